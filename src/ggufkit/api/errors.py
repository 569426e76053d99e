"""Errors advise options, as in "pass --force". A caller in Python is told of keywords instead."""

import re
from collections.abc import Callable, Mapping
from functools import wraps
from inspect import Parameter, signature
from typing import Any, ParamSpec, TypeVar

from ggufkit.convert.options import ConfigOptions
from ggufkit.pipeline.specs import Calibration
from ggufkit.runtime.errors import GgufkitError
from ggufkit.vocab.options import VocabOptions

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# A command in backticks keeps its options.
_OPTION = re.compile(
    r"`[^`]*`|(?<![^\s(])(--[a-z][a-z-]*|-[ofc])(?=[\s,:;)]|\.(?!\S)|$)"
    r"( (?:best|[A-Z]+)\b|(?<=--family) [\w-]+)?"
)
_RENAMED = {
    "-o": "output",
    "-c": "chunk_size",
    "--ctx": "context",
    "--eval-file": "eval_texts",
    "--in-file": "in_files",
    "--tensor-type": "tensor_types",
    "--tensor-type-file": "tensor_type_files",
    "--set": "set_keys",
    "--remove": "remove_keys",
}
# The keywords that take a class of options, and the fields that are not named as their options are.
_CLASSES: dict[str, type] = {
    "vocabulary": VocabOptions,
    "config": ConfigOptions,
    "calibrate": Calibration,
    "calibration": Calibration,
}
_RENAMED_FIELDS = {"-f": "files", "--allow-tokenizer-mismatch": "allow_mismatch"}


def keyword_errors(
    *like: Callable[..., Any],
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """For a public function. `like` are the functions whose keywords it takes too."""

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @wraps(function)
        def call(*positional: Arguments.args, **named: Arguments.kwargs) -> Result:
            try:
                return function(*positional, **named)
            except GgufkitError as error:
                known = {k: v for each in (*like, function) for k, v in signature(each).parameters.items()}
                error.reword(lambda text: _OPTION.sub(lambda found: _as_keyword(found, known), text))
                raise

        return call

    return decorate


def _as_keyword(found: re.Match[str], parameters: Mapping[str, Parameter]) -> str:
    """An option that the function lacks is another command's, and stays as it is."""
    if not (option := found[1]):
        return found[0]
    name = _RENAMED.get(option, option.lstrip("-").replace("-", "_"))
    for keyword, group in _CLASSES.items():
        field = signature(group).parameters.get(_RENAMED_FIELDS.get(option, name))
        if field and keyword in parameters:
            value = f'"{found[2][1:]}"' if option == "--family" and found[2] else "..."
            return f"`{keyword}={group.__name__}({field.name}={True if field.default is False else value})`"
    if name not in parameters:
        return found[0]
    if parameters[name].default is False:
        return f"`{name}=True`{found[2] or ''}"
    return f'`{name}="best"`' if found[2] == " best" else f"`{name}=`"
