"""Calibration text: the shipped corpus, users' files, and cutting tokens into chunks."""
