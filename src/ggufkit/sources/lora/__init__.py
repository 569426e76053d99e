"""PEFT's LoRA adapters, merged into their base as its rows are read."""
