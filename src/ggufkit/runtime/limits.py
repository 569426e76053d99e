"""What an input may ask for. Each is far above any real model, and is listed in the manual."""

import re

from ggufkit.runtime.errors import GgufkitError

HEADER_BYTES = 1 << 28
# The strings and the arrays are those inside arrays, all together.
HEADER_COUNTS = {"keys": 1 << 16, "tensors": 1 << 17, "strings": 1 << 23, "arrays": 1 << 16}
NESTING = 8
TOKENS = 1 << 22

TEMPLATE_SECONDS = 5
TEMPLATE_BYTES = 1 << 29
TEMPLATE_CHARACTERS = 1 << 24  # beyond those that it was given

IMAGE_PIXELS = 1 << 26
IMAGE_BYTES = 1 << 29
IMAGE_ASPECT_RATIO = 200  # Qwen's processors refuse more too

# By the ends of their names in config.json and in GGUF.
_COUNTS = {
    r"layers?|block_count": 1 << 11,
    r"experts|expert_count|heads?|head_count(_kv)?": 1 << 14,
    r"(hidden|intermediate)_size|dim|d_model|d_kv|n_embd": 1 << 20,
    r"(embedding|key|value)_length|dimension_count": 1 << 20,
}


def within_limit(number: int, name: str, subject: str) -> int:
    for ending, limit in _COUNTS.items():
        if number > limit and re.search(f"({ending})$", name):
            raise GgufkitError(f"{subject} is {number:,}, which passes the limit of {limit:,}.")
    return number
