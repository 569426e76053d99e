"""Datasets on the Hugging Face Hub. `datasets` finds a split's files, and they are read by ranges."""

import logging
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from ggufkit.corpus.arrow_records import optional_module
from ggufkit.corpus.files import file_samples, format_of
from ggufkit.corpus.in_memory import memory_samples
from ggufkit.corpus.options import ReadOptions
from ggufkit.corpus.samples import RawSample
from ggufkit.runtime.errors import GgufkitError, listing

_ADDRESS = re.compile(
    r"(?P<site>(hf://|(https?://)?(huggingface\.co|hf\.co)/)datasets/)?"
    r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?(site)/?)(?P<parts>(:[\w.-]+){0,2})",
    re.ASCII,
)
_BLOCK = 1 << 20
# `datasets` would otherwise also call two hosts beside the Hub, and before 4.0 offer to run a script.
_SETTINGS = ("USE_PARQUET_EXPORT", "HF_UPDATE_DOWNLOAD_COUNTS", "HF_DATASETS_TRUST_REMOTE_CODE")


def hub_dataset_name(given: str) -> str | None:
    """As owner/name[:CONFIG][:SPLIT].

    None for what is more likely a mistyped path: it has a file's suffix, or its folder is here.
    """
    if not (address := _ADDRESS.fullmatch(given)):
        return None
    path = Path(address["repository"])
    if not address["site"] and (format_of(path.name) or path.parent.is_dir()):
        return None
    return address["repository"] + address["parts"]


def hub_samples(name: str, options: ReadOptions) -> Iterator[RawSample]:
    repository, *parts = name.split(":")
    datasets = optional_module("datasets", f"{name}, which is no file or folder here, from the Hub")
    try:
        with _quiet(datasets):
            builder, asked = _builder(datasets, repository, parts)
            files = builder.config.data_files or {}
            split = options.choose_split(map(str, files or builder.info.splits), asked, name)
            addresses = list(files.get(split, ()))
            is_plain = addresses and all(map(format_of, addresses)) and not _has_options(builder.config)
            rows = None if is_plain else builder.as_streaming_dataset(split)
        if rows is not None:
            yield from memory_samples(rows, name, options)
            return
        from huggingface_hub import HfFileSystem

        hub = HfFileSystem(endpoint=datasets.config.HF_ENDPOINT)
        for address in addresses:
            with hub.open(address, "rb", block_size=_BLOCK) as file:
                yield from file_samples(file, re.sub(r"^hf://datasets/|@\w+", "", address), options)
    except GgufkitError:
        raise
    except datasets.exceptions.DatasetNotFoundError as error:
        raise GgufkitError(
            f"{repository} is not found: it is no file or folder here, and the Hub has no such dataset "
            "or keeps it from you.",
            "Check the spelling. If it is private or gated, get access and log in with `hf auth login`.",
        ) from error
    except Exception as error:  # the HTTP client's own exceptions come through too
        cause = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        raise GgufkitError(
            f"{name} is no file or folder here, and could not be read from the Hub: {cause}."
        ) from error


def _builder(datasets: Any, repository: str, parts: list[str]) -> tuple[Any, str | None]:
    """With the split that was asked for. `parts` are a config and a split, or either."""
    configs = datasets.get_dataset_config_names(repository)
    config, *split = parts if len(parts) == 2 or (parts and parts[0] in configs) else [None, *parts]
    try:
        return datasets.load_dataset_builder(repository, config), split[0] if split else None
    except ValueError as error:
        if config in configs or (config is None and len(configs) == 1):
            raise
        raise GgufkitError(
            f"{repository} has the configs {listing(configs, 12)}"
            + (f", and none named {parts[0]}." if parts else "."),
            f"Name one, as in {repository}:{configs[0]} or {repository}:{configs[0]}:train.",
        ) from error


def _has_options(config: Any) -> bool:
    """A dataset's card can say that the records are in one field of a file, or name a table's columns."""
    return any(getattr(config, option, None) for option in ("field", "names", "column_names"))


@contextmanager
def _quiet(datasets: Any) -> Iterator[None]:
    """Without logs and progress bars, which the libraries print."""
    with ExitStack() as restore:
        for name in filter(partial(hasattr, datasets.config), _SETTINGS):
            restore.callback(setattr, datasets.config, name, getattr(datasets.config, name))
            setattr(datasets.config, name, False)
        for logger in map(logging.getLogger, ("datasets", "huggingface_hub")):
            restore.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        if not datasets.are_progress_bars_disabled():
            restore.callback(datasets.enable_progress_bars)
        datasets.disable_progress_bars()
        yield
