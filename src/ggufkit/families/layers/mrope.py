"""M-RoPE: each pair of a head follows an image token's time, row or column. In text the three are equal."""

from dataclasses import replace

from ggufkit.engine.hparams import Hparams, Rope
from ggufkit.families.config.rope import frequencies, rope_fields
from ggufkit.families.spec import Description
from ggufkit.format.metadata import ValueType, numbers
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.config import Config

SECTIONS_KEY, _FIELD = "rope.dimension_sections", "mrope_section"
_UNNOTICED = 1e-5  # radians for each row or column of an image


def _consecutive(sections: list[int], pairs: int) -> tuple[int, ...]:
    axes = [axis for axis, count in enumerate(sections) for _ in range(min(count, pairs))]
    return tuple((axes + [0] * pairs)[:pairs])


def _interleaved(sections: list[int], pairs: int) -> tuple[int, ...]:
    """The axes take turns, and time has the turns of a section that is used up."""
    return tuple(pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in range(pairs))


class MropeHparams(Hparams):
    is_interleaved = True

    @property
    def rope(self) -> Rope:
        rope, axes = super().rope, _interleaved if self.is_interleaved else _consecutive
        return replace(
            rope, axes=axes([self.at(axis).count(SECTIONS_KEY, 0) for axis in range(3)], rope.dim // 2)
        )


def _sections(config: Config, default: list[int]) -> list[int]:
    sections = rope_fields(config).whole_numbers(_FIELD, default)
    if len(sections) != 3 or min(sections) < 0:
        raise config.unsupported(f"the {_FIELD} {sections}")
    return sections


def with_consecutive_sections(description: Description, config: Config, default: list[int]) -> Description:
    sections, pairs = _sections(config, default), description.hparams["rope.dimension_count"].data // 2
    if sum(sections) != pairs:
        raise config.unsupported(f"the {_FIELD} {sections} for a head of {pairs} pairs")
    return description | {SECTIONS_KEY: numbers(ValueType.INT32, [*sections, 0])}


def with_interleaved_sections(
    description: Description, config: Config, default: list[int], reporter: Reporter
) -> Description:
    """llama.cpp does not rotate a pair whose section is used up, even in text. So none is written as that.

    In Qwen3-VL this moves two of the slowest pairs from time to the rows and columns.
    """
    dim, base = (description.hparams[f"rope.{key}"].data for key in ("dimension_count", "freq_base"))
    stated, pairs = _sections(config, default), dim // 2
    moved = [pair for pair, axis in enumerate(_interleaved(stated, pairs)) if axis != pair % 3]
    sections = [len(range(axis, pairs, 3)) for axis in range(3)]
    if moved and frequencies(base, dim)[moved].max() > _UNNOTICED:
        reporter.warn(
            f"llama.cpp cannot run the {_FIELD} {stated}, so it is written as {sections}. "
            "Results will differ from the source's for images, but not for text."
        )
    return description | {SECTIONS_KEY: numbers(ValueType.INT32, [*sections, 0])}
