"""How sentence-transformers makes one embedding of a text's tokens, as far as GGUF can state it."""

from pathlib import Path
from typing import Any, TypeVar, cast

from gguf import PoolingType

from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.progress import Reporter
from ggufkit.runtime.text import read_json
from ggufkit.sources.config import Config
from ggufkit.sources.weights.files import refuse_outside

Rows = TypeVar("Rows")

MODULES = "modules.json"
POOLING_FILES = (MODULES, "*/config.json")
_MODES = {"mean": PoolingType.MEAN, "cls": PoolingType.CLS, "lasttoken": PoolingType.LAST}
_FLAG = "pooling_mode_"
# llama.cpp's programs normalise unless told not to, so no key is needed for that.
_SUPPORTED_MODULES = ("Transformer", "Pooling", "Normalize", "Dropout")
_HINT = "llama.cpp would give other embeddings. To convert it all the same and do that step yourself, "


def read_pooling(folder: Path, reporter: Reporter, has_dense: bool = False) -> PoolingType | None:
    """None if the checkpoint does not say. Steps that llama.cpp cannot take are refused."""
    path, pooling = folder / MODULES, None
    for kind, module in read_modules(folder):
        if kind not in _SUPPORTED_MODULES and not (kind == "Dense" and has_dense and pooling):
            raise GgufkitError(
                f"{path} has a {kind} module, which GGUF cannot state for this family.",
                f"{_HINT}remove it from {MODULES}.",
            )
        if kind == "Pooling":
            pooling = _mode(module_config(folder, module), reporter)
    return pooling


def has_module(folder: Path, name: str) -> bool:
    return any(kind.endswith(name) for kind, _ in read_modules(folder))


def pool(states: Rows, pooling: int) -> Rows:
    """One row for all tokens, in numpy or torch. Without pooling, every row is kept."""
    rows: Any = states
    if pooling == PoolingType.MEAN:
        return cast(Rows, rows.mean(0)[None])
    chosen: dict[int, slice] = {PoolingType.CLS: slice(1), PoolingType.LAST: slice(-1, None)}
    return cast(Rows, rows[chosen.get(pooling, slice(None))])


def read_modules(folder: Path) -> list[tuple[str, Config]]:
    """Each one's class, and its entry in the list."""
    if not (path := folder / MODULES).is_file():
        return []
    modules = read_json(path)
    if not isinstance(modules, list) or not all(isinstance(module, dict) for module in modules):
        raise GgufkitError(f"{path} is not a list of modules.")
    entries = [Config(path, module) for module in modules]
    return [(entry.text("type").rpartition(".")[2], entry) for entry in entries]


def module_folder(folder: Path, module: Config) -> Path:
    refuse_outside(module.path, [name := module.text("path", "")])
    return folder / name


def module_config(folder: Path, module: Config) -> Config:
    return Config.read(module_folder(folder, module) / "config.json")


def _mode(config: Config, reporter: Reporter) -> PoolingType:
    flagged = [
        key.removeprefix(_FLAG).removesuffix("_tokens").removesuffix("_token")
        for key in config.fields
        if key.startswith(_FLAG) and config.flag(key, False)
    ]
    modes = config.texts("pooling_mode") or flagged or ["mean"]
    if len(modes) > 1 or modes[0] not in _MODES:
        raise GgufkitError(
            f"{config.path} asks for {' and '.join(modes)} pooling, and GGUF can state only one of "
            f"{', '.join(_MODES)}.",
            f"{_HINT}remove Pooling from {MODULES}, and run llama.cpp with --pooling none.",
        )
    if modes == ["mean"] and not config.flag("include_prompt", True):
        reporter.warn(
            f"{config.path} leaves a prompt's tokens out of the mean, and llama.cpp does not. "
            "Embeddings of texts with a prompt will differ."
        )
    return _MODES[modes[0]]
