"""Tokenizer files to GGUF metadata, and that metadata back to llama.cpp's tokenizer."""
