"""What holds for every text of a run: its encoding, its columns, and which split of a dataset is read."""

from collections.abc import Iterable, Mapping
from copy import copy
from dataclasses import dataclass

from ggufkit.runtime.errors import GgufkitError, UsageError, listing
from ggufkit.runtime.progress import Reporter

# Each field, and the columns that trainers' formats keep it in. The first that has a value counts.
_USUAL = {
    "messages": ("messages", "conversations", "conversation"),
    "text": ("text",),
    "prompt": ("prompt", "instruction", "question", "query"),
    "input": ("input", "context"),
    "completion": ("completion", "output", "response", "chosen", "answer", "document", "passage", "positive"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "tools": ("tools",),
}
_FIELD_BY_COLUMN = {column: field for field, columns in _USUAL.items() for column in columns}
# A record has its text in one field, or in a prompt and a completion.
_WHOLE, _PAIR = ("messages", "text"), ("prompt", "input", "completion")
_BY_POSITION = {1: ("text",), 2: ("prompt", "completion"), 3: _PAIR}

IMAGE_COLUMNS = ("images", "image", "image_paths", "image_path", "image_urls", "image_url", "file_name")
CAPTION_COLUMNS = ("text", "caption", "captions", "description", "prompt", "additional_feature")

_SPLITS = ("train", "validation", "test")

COLUMNS_HINT = "Name the columns with --columns prompt=NAME,completion=NAME, or text=NAME, or messages=NAME."


def normalize(name: object) -> str:
    return str(name).strip().lower()


class Columns:
    """The columns that the user named. They hold for every record that has them, and others are as usual."""

    def __init__(self, given: Mapping[str, str] | str | None = None) -> None:
        self.named = {}
        for field, column in _pairs(given) if isinstance(given, str) else (given or {}).items():
            if normalize(field) not in _FIELD_BY_COLUMN or not normalize(column):
                raise UsageError(
                    f"--columns cannot have {field}={column}.",
                    f"It takes FIELD=COLUMN, where the fields are {', '.join(_USUAL)}.",
                )
            self.named[_FIELD_BY_COLUMN[normalize(field)]] = normalize(column)
        self.were_found = self.skipped_images = self._reads_images = False

    def with_images(self) -> "Columns":
        """A table's images are most of its bytes, so they are read only when they will be used."""
        columns = copy(self)
        columns._reads_images = True
        return columns

    def of(self, keys: Iterable[str]) -> dict[str, list[str]]:
        """Among these keys, the columns of each field that has any."""
        keys = set(keys)
        named = self.named if keys >= set(self.named.values()) else {}
        self.were_found |= bool(named)
        # A field that is named must not lose to another shape that the record also has.
        rivals = _WHOLE if named.keys() & _PAIR else (*_WHOLE, *_PAIR) if named.keys() & _WHOLE else ()
        keys -= set(named.values())
        usual = {field: [name for name in names if name in keys] for field, names in _USUAL.items()}
        found = {field: names for field, names in usual.items() if names and field not in rivals}
        return found | {field: [column] for field, column in named.items()}

    def needed(self, names: Iterable[str]) -> list[str]:
        """Those of a table's columns that are worth reading. All, if the error must list them."""
        names = list(names)
        found = self.of(map(normalize, names))
        if not found.keys() & {*_WHOLE, "completion"}:
            return names
        wanted = {name for columns in found.values() for name in columns}
        if self._reads_images:
            wanted.update(IMAGE_COLUMNS)
        else:
            self.skipped_images |= any(normalize(name) in IMAGE_COLUMNS for name in names)
        return [name for name in names if normalize(name) in wanted]

    def hold_text(self, keys: Iterable[str]) -> bool:
        return bool(self.of(keys).keys() & {*_WHOLE, *_PAIR})

    def require_found(self) -> None:
        """A mistyped name must not pass for records that happen to have a usual column too."""
        if self.named and not self.were_found:
            raise GgufkitError(
                f"No text begins with records that have the columns {listing([*self.named.values()])}.",
                "Check --columns.",
            )


def _pairs(option: str) -> list[tuple[str, str]]:
    """`prompt=a,completion=b`, or only `a,b`."""
    items = [item.strip() for item in option.split(",")]
    if "=" not in option and len(items) in _BY_POSITION:
        return list(zip(_BY_POSITION[len(items)], items, strict=True))
    return [(field, column) for field, _, column in (item.partition("=") for item in items)]


@dataclass(frozen=True)
class ReadOptions:
    reporter: Reporter
    encoding: str | None
    columns: Columns
    for_evaluation: bool

    def choose_split(self, names: Iterable[str], asked: str | None, source: str) -> str:
        """Such a name as `train_sft` stands in for `train`."""
        names = list(names)
        listed = listing(names, 12)
        if asked is not None and asked not in names:
            raise GgufkitError(f"{source} has no split named {asked}.", f"It has {listed}.")
        if asked is not None or len(names) == 1:
            return asked or names[0]
        # A file must not be scored on what it was calibrated on.
        for wanted in reversed(_SPLITS) if self.for_evaluation else _SPLITS:
            if like := [wanted] if wanted in names else [name for name in names if name.startswith(wanted)]:
                self.reporter.note(f"Of {source}'s splits ({listed}), {like[0]} is used.")
                return like[0]
        raise GgufkitError(
            f"{source} has the splits {listed}.", f"Name one, as in {source}:{''.join(names[:1])}."
        )
