"""Judging a GGUF file: by itself, against its source, and in llama.cpp."""
