"""Changing a GGUF file's metadata, with its tensors copied untouched."""
