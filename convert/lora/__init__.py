"""A LoRA adapter as a file of its own, which llama.cpp applies at run time."""
