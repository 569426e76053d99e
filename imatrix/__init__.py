"""Importance matrices: collecting them, and both of llama.cpp's file formats."""
