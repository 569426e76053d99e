"""Rope parameters that a config gives twice. Programs differ in which they read, so they must agree."""

from collections.abc import Iterator, Mapping
from typing import Any

from ggufkit.families.config.rope import ORIGINAL, UNSCALED, widest_rope
from ggufkit.families.config.windows import FULL, SLIDING
from ggufkit.runtime.errors import problems_error
from ggufkit.sources.config import Config

_NEW, _OLD, _THETA, _TYPE = "rope_parameters", "rope_scaling", "rope_theta", "rope_type"
_PARTIAL = "partial_rotary_factor"


def refuse_rope_conflicts(whole: Config, text: Config, defaults: Mapping[str, Any]) -> None:
    """`text` is the text model's part of `whole`, without its family's `defaults`."""
    problems = [*_between_spellings(text, defaults)]
    if "text_config" in whole:
        problems += _beside_text_config(whole, text.with_defaults(defaults))
    if problems:
        place = f"text_config's {_NEW}" if "text_config" in whole else _NEW
        raise problems_error(
            f"{whole.path} has rotary settings that conflict",
            problems,
            f"Put the values that you mean into {place}, and remove the other {_THETA} and {_OLD}.",
        )


def _values(section: Config) -> dict[str, Any]:
    """Without what changes nothing for text: the type `default`, and the sections for images."""
    values = {key: value for key, value in section.fields.items() if key in section and "mrope" not in key}
    values[_TYPE] = section.text(_TYPE, section.text("type", "default")).lower()
    values.pop("type", None)
    if values[_TYPE] in UNSCALED:
        del values[_TYPE]
    elif values[_TYPE] in ("su", "yarn") and "long_factor" in values:
        values[_TYPE] = "longrope"
    return values


def _between_spellings(config: Config, defaults: Mapping[str, Any]) -> Iterator[str]:
    parameters, scaling = config.section(_NEW), config.section(_OLD)
    by_layer_type = FULL in parameters or SLIDING in parameters
    name = f"{_NEW}.{FULL}" if by_layer_type else _NEW
    new, old = _values(parameters.section(FULL) if by_layer_type else parameters), _values(scaling)
    thetas = [(_THETA, name, new), (_THETA, _OLD, old)]
    thetas.append(("rope_local_base_freq", f"{_NEW}.{SLIDING}", _values(parameters.section(SLIDING))))
    for key, section, values in thetas:
        if key in config and values.get(_THETA, config.real(key)) != config.real(key):
            yield f"{key} is {config.fields[key]!r}, and {section}.{_THETA} is {values[_THETA]!r}"
    if not scaling.fields:
        return
    if scaling.text(_TYPE, scaling.text("type", "")) in UNSCALED:
        old[_TYPE] = "default"
    # transformers reads rope_scaling in place of all rope_parameters, and fills it up with these.
    usual = {_THETA: 10000.0, _PARTIAL: 1.0, ORIGINAL: config.fields.get("max_position_embeddings")}
    filled = config.with_defaults(usual | dict(defaults))
    for key, value in new.items():
        if key in old:
            if old[key] != value:
                yield f"{_OLD}.{key} is {old[key]!r}, and {name}.{key} is {value!r}"
        elif not by_layer_type and not (key == _THETA and key in config):
            read = filled.fields.get(key) if key in usual else None
            if read != value:
                result = f"has no {key}" if read is None else f"takes {key} to be {read!r}"
                yield f"{name}.{key} is {value!r}, but transformers reads {_OLD} in its place, and {result}"


def _beside_text_config(whole: Config, text: Config) -> Iterator[str]:
    given = {(_THETA, _THETA): whole.fields[_THETA]} if _THETA in whole else {}
    for name in (_NEW, _OLD):
        section = whole.section(name)
        section = section.section(FULL) if FULL in section else section
        given |= {(f"{name}.{key}", key): value for key, value in _values(section).items()}
    for (name, key), value in given.items():
        if (read := widest_rope(text).fields.get(key)) != value:
            inner = f"has no {key}" if read is None else f"gives {read!r}"
            yield f"{name} is {value!r} at the top level, and text_config, which transformers reads, {inner}"
