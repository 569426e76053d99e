"""Opening a Hugging Face checkpoint as a GGUF model, without reading its weights."""
