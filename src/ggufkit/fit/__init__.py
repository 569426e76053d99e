"""The memory that llama.cpp needs to run a model, from its header alone."""
