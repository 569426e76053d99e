"""Measurements against llama.cpp. Run each as `python -m benchmarks.NAME`."""
