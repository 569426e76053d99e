"""Which files of a folder belong together: a text model, its projector and its draft.

A folder often holds several models, and a fine-tune's projector fits its base too. So fitting is not
enough: the files' names or their `general.name` must tie them together.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ggufkit.convert.options import MMPROJ, MTP
from ggufkit.format.model import DEPENDENT, Model
from ggufkit.format.reader import read_model
from ggufkit.format.shards import prefix_of
from ggufkit.pipeline.specs import model_stem
from ggufkit.runtime.errors import GgufkitError
from ggufkit.verify.pairing import draft_problems, marker_problems, projector_problems

__all__ = ["draft_beside", "draft_problems", "projector_beside", "projector_problems"]

_PURPOSES = {MMPROJ: "projector", MTP: "draft"}
_PROBLEMS: dict[str, Callable[[Model, Model], list[str]]] = {
    "projector": projector_problems,
    "draft": draft_problems,
}
_PART = re.compile(rf"^{MTP}-|(?<![a-z]){MMPROJ}(?![a-z])", re.I)
_TYPE = re.compile(r"(^|[-._])(ud-)?([it]?q\d(_[a-z0-9]+)*|b?fp?(16|32)|mxfp4(_moe)?)$", re.I)


@dataclass(frozen=True)
class Sibling:
    """A file beside another, with all that is wrong with running the two together."""

    path: Path
    model: Model
    problems: list[str]
    other_name: str = ""  # the text model's general.name, if the two differ

    @property
    def belongs(self) -> bool:
        return not self.problems and not self.other_name


def projector_beside(path: Path, model: Model) -> Path | None:
    """That of the text model in `path`. Of several types, the largest."""
    return next((each.path for each in parts_beside(path, model, MMPROJ) if each.belongs), None)


def draft_beside(path: Path, model: Model) -> Path | None:
    """The one written with the file `path`, or else the largest of its model."""
    return next((each.path for each in parts_beside(path, model, MTP) if each.belongs), None)


def model_beside(path: Path, part: Model) -> Path | None:
    """The text model of the projector or draft in `path`."""
    return next((each.path for each in models_beside(path, part) if each.belongs), None)


def parts_beside(path: Path, model: Model, name: str) -> list[Sibling]:
    """A text model's `mmproj` or `mtp` files, the best first. Those only named for it are listed too."""
    if model.purpose in DEPENDENT:
        return []
    files = [file for file in _files(path) if _part_name(file) == name]
    files.sort(key=lambda file: (not _is_own_draft(path, file), -file.stat().st_size))
    found = (
        _pair(file, part, (path, model), (file, part))
        for file, part in _opened(files)
        if _purpose(part) == _PURPOSES[name]
    )
    return sorted(filter(None, found), key=lambda each: not each.belongs)


def models_beside(path: Path, part: Model) -> list[Sibling]:
    """The text models of a projector or a draft, the smallest first, with those only named for it."""
    files = [file for file in _files(path) if not _part_name(file)]
    files.sort(key=lambda file: (not _is_own_draft(file, path), file.stat().st_size))
    found = (
        _pair(file, text, (file, text), (path, part))
        for file, text in _opened(files)
        if text.embedding_rows and text.purpose not in DEPENDENT
    )
    return sorted(filter(None, found), key=lambda each: not each.belongs)


def _pair(file: Path, found: Model, text: tuple[Path, Model], part: tuple[Path, Model]) -> Sibling | None:
    """`found` is one of the two, and None says that nothing ties them."""
    with suppress(GgufkitError):  # a key of the wrong type
        names = [each.metadata.scalar("general.name", str, "") for _, each in (text, part)]
        is_named_for = _stem(part[0]) in {_stem(text[0]), _letters(model_stem(text[1]))} - {""}
        is_namesake = all(names) and _letters(names[0]) == _letters(names[1])
        # As in mmproj-model-f16.gguf, which can only mean the one model of its folder.
        is_anonymous = not names[1] and _stem(part[0]) in ("", "model") and _is_only_model(text[0])
        if not (is_named_for or is_namesake or is_anonymous):
            return None
        problems = _PROBLEMS[_purpose(part[1])](text[1], part[1])
        if is_namesake and problems == marker_problems(text[1], part[1]):
            problems = []  # a fault of the checkpoint that both were made from
        if is_named_for or not problems or _is_only_model(text[0]):
            other_name = names[0] if all(names) and not is_namesake else ""
            return Sibling(file, found, problems, other_name)
    return None


def _purpose(part: Model) -> str:
    """Some drafts hold a whole model's layers too."""
    with suppress(GgufkitError):
        return "draft" if part.hparam("nextn_predict_layers") else part.purpose
    return ""


def _files(path: Path) -> list[Path]:
    with suppress(OSError):
        files = (file for file in path.parent.iterdir() if file.suffix.lower() == ".gguf")
        return sorted(file for file in files if file.name != path.name and file.is_file())
    return []


def _opened(files: list[Path]) -> Iterator[tuple[Path, Model]]:
    """A later shard does not open, and a damaged file is no reason to fail on another."""
    for file in files:
        try:
            yield file, read_model(file)
        except GgufkitError:
            continue


def _part_name(file: Path) -> str:
    found = _PART.search(file.name)
    return found[0].lower().rstrip("-") if found else ""


def _is_own_draft(text: Path, draft: Path) -> bool:
    return prefix_of(draft) == f"{MTP}-{prefix_of(text)}"


def _is_only_model(path: Path) -> bool:
    others = (file for file in _files(path) if not _part_name(file) and "imatrix" not in file.name.lower())
    return all(_stem(file) == _stem(path) for file in others)


def _stem(file: Path) -> str:
    """The model's name in a file's, without the part and the type."""
    return _letters(_TYPE.sub("", _PART.sub("", prefix_of(file)).rstrip("-._")))


def _letters(name: str) -> str:
    """Converters spell one name with spaces or hyphens, and in either case."""
    return re.sub(r"[\W_]+", "", name).lower()
