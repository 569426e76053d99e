"""Calibration text, from the shipped corpus or from users' files and datasets, as chunks of token ids.

`texts` opens each source. Its files give records, which `records` turns into samples. `stream` tokenizes the
samples, conversations through the model's chat template, and `chunks` cuts the tokens as llama-imatrix does.
`image_samples` gathers images from folders and records, and renders the prompts that show them.
"""
