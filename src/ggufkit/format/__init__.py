"""The GGUF container: metadata, lazy tensors, the reader, the writer and the loader's rules."""
