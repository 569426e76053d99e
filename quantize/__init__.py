"""Choosing a type for each tensor, encoding it, and writing the result."""
