"""LoRA adapters: merged into their base as its rows are read, or kept apart as their factors."""
