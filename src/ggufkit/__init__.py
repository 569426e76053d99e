"""Convert, calibrate and quantize language models into GGUF files for llama.cpp."""
