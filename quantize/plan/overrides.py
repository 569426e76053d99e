"""The user's departures from a preset, in llama-quantize's syntax."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from ggufkit.format.metadata import NAMED_TYPES, Metadata, ValueType, parse_scalar
from ggufkit.format.model import TensorType
from ggufkit.quantize.plan.presets import find_tensor_type
from ggufkit.runtime.errors import UsageError

TypeRule = tuple[re.Pattern[str], TensorType]  # tensors whose name holds a match take the type


@dataclass(frozen=True)
class Overrides:
    pure: bool = False
    rules: Sequence[TypeRule] = ()
    output_type: TensorType | None = None
    embedding_type: TensorType | None = None
    leave_output: bool = False
    allow_requantize: bool = False
    kept: frozenset[str] = frozenset()  # tensors that must stay as they are, though their names do not say so
    keys: Metadata = field(default_factory=Metadata)


def parse_type_rule(text: str) -> TypeRule:
    pattern, _, type_name = text.rpartition("=")
    if not pattern:
        raise UsageError(f"The tensor type rule {text!r} is not PATTERN=TYPE.", "For example: attn_v=q8_0")
    try:
        return re.compile(pattern.strip(), re.I), find_tensor_type(type_name)
    except re.error as error:
        raise UsageError(f"{pattern!r} is not a regular expression: {error}.") from error


def parse_key_overrides(texts: Sequence[str], existing: Metadata) -> Metadata:
    """KEY=TYPE:VALUE. An integer is u32, as the loader wants, unless the key already has another width."""
    keys = Metadata()
    for text in texts:
        key, _, typed = text.partition("=")
        kind, colon, value = typed.partition(":")
        if not key or not colon or kind.lower() not in NAMED_TYPES:
            hint = f"TYPE is one of {', '.join(NAMED_TYPES)}. For example: general.name=str:My-Model"
            raise UsageError(f"The override {text!r} is not KEY=TYPE:VALUE.", hint)
        value_type = NAMED_TYPES[kind.lower()]
        if value_type is ValueType.UINT32 and key in existing and type(existing[key].data) is int:
            value_type = existing[key].type
        keys[key] = parse_scalar(key, value, value_type)
    return keys
