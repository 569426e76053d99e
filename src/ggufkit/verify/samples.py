"""A picture and a sound to run a projector on. They are computed, so every machine has the same."""

import numpy as np
from PIL import Image, ImageDraw

SAMPLING_RATE = 16_000
_SECONDS = 2


def sample_picture(size: tuple[int, int]) -> Image.Image:
    """A red disc and a blue square on a pale gradient. No two channels, rows or columns are alike."""
    width, height = size
    y, x = np.mgrid[:height, :width] / np.reshape([height, width], (2, 1, 1))
    shades = np.stack([250 - 50 * x, 250 - 50 * y, 200 + 50 * x * y], -1)
    picture, side = Image.fromarray(shades.astype(np.uint8)), min(width // 3, 2 * height // 3)
    left, top, pen = width // 10, height // 8, ImageDraw.Draw(picture)
    pen.ellipse((left, top, left + side, top + side), (210, 30, 30))
    pen.rectangle((width - left - side, height - top - side, width - left, height - top), (30, 60, 200))
    return picture


def sample_sound() -> np.ndarray:
    """A few overtones that glide upwards, in faint noise."""
    time = np.arange(_SECONDS * SAMPLING_RATE) / SAMPLING_RATE
    phase = 2 * np.pi * (150 + 100 * time) * time
    voice = sum(np.sin(overtone * phase) / overtone for overtone in range(1, 6)) * np.sin(5 * time)
    return np.asarray(0.15 * voice + np.random.default_rng(0).normal(0, 0.01, len(time)), np.float32)
