"""Markdown in which a model's or a user's text stays text."""

import re
from collections.abc import Sequence
from urllib.parse import quote

from ggufkit.publish.card.front_matter import one_line

# An underscore inside a word is no markup. The rest also stops bare addresses, emoji codes and mathematics.
_MARKUP = re.compile(r"[\\`*\[\]<>|&#!~$:@]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.", re.I)
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def escaped(text: str) -> str:
    """For use inside a line, not at its start."""
    return _MARKUP.sub(r"\\\g<0>", one_line(text))


def file_link(name: str) -> str:
    return f"[{escaped(name)}]({quote(name, safe='', errors='surrogateescape')})"


def code_block(lines: Sequence[str]) -> str:
    """Indented, because no text can close such a block."""
    return "\n".join(f"    {one_line(line)}" for line in lines)


def fenced_block(text: str, language: str = "text") -> str:
    """It keeps empty lines and spaces. The fence is longer than any that the text holds."""
    text = _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
