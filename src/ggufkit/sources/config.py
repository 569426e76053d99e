"""A checkpoint's config.json, read with errors that name the field."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.limits import within_limit
from ggufkit.runtime.text import read_json_object

WITH_LLAMA_CPP = (
    "Convert it with llama.cpp's convert_hf_to_gguf.py, if that supports it. "
    "`gguf quantize` then works on that file."
)
_COUNT_LIMIT = 2**32
_LARGEST_FLOAT32 = 3.4028235e38


@dataclass(frozen=True)
class Config:
    """A field that is null counts as absent. A getter without a default needs the field."""

    path: Path
    fields: Mapping[str, Any]
    family: str | None = None  # the one to take it for, if its class is unknown

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls(path, read_json_object(path))

    def __contains__(self, key: str) -> bool:
        return self.fields.get(key) is not None

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Config":
        """Defaults fill fields that are left out. An explicit null stays null, as in transformers."""
        return replace(self, fields={**defaults, **self.fields})

    def with_fields(self, **fields: Any) -> "Config":
        return replace(self, fields={**self.fields, **fields})

    def section(self, key: str) -> "Config":
        return replace(self, fields=self._get(key, {}, dict, "an object"))

    def count(self, key: str, default: int | None = None) -> int:
        number = self._get(key, default, int | float, "a whole number")
        if not 0 < number < _COUNT_LIMIT or number != int(number):
            raise self._wrong(key, "a positive whole number")
        return within_limit(int(number), key, f"{key} in {self.path}")

    def real(self, key: str, default: float | None = None) -> float:
        number = self._get(key, default, int | float, "a number")
        if not abs(number) <= _LARGEST_FLOAT32:
            raise self._wrong(key, "a finite number")
        return float(number)

    def flag(self, key: str, default: bool | None = None) -> bool:
        return bool(self._get(key, default, int, "true or false"))

    def text(self, key: str, default: str | None = None) -> str:
        return str(self._get(key, default, str, "a string"))

    def texts(self, key: str) -> list[str]:
        items = self._get(key, [], list | str, "a list of strings")
        return [items] if isinstance(items, str) else [str(item) for item in items]

    def whole_numbers(self, key: str, default: list[int] | None = None) -> list[int]:
        items = self._get(key, default, list, "a list of whole numbers")
        if not all(type(item) is int for item in items):
            raise self._wrong(key, "a list of whole numbers")
        return list(items)

    def unsupported(self, what: str, hint: str = "") -> GgufkitError:
        return GgufkitError(
            f"{self.path} asks for {what}, which GGUF cannot state for this family.",
            f"llama.cpp would run a different model, so nothing was written. {hint}".rstrip(),
        )

    def _get(self, key: str, default: Any, kind: Any, expected: str) -> Any:
        if key not in self:
            if default is None:
                raise GgufkitError(f"{self.path} has no {key}, which this family needs.")
            return default
        if not isinstance(self.fields[key], kind) or (isinstance(self.fields[key], bool) and kind is not int):
            raise self._wrong(key, expected)
        return self.fields[key]

    def _wrong(self, key: str, expected: str) -> GgufkitError:
        return GgufkitError(
            f"{self.path} gives {key} as {self.fields.get(key)!r}, where {expected} is needed."
        )
