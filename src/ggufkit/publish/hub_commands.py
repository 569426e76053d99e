"""The commands that fetch one model from a repository on the Hub. The card's tests run them."""

import glob
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from ggufkit.format.shards import SHARD_NAME
from ggufkit.publish.launch import ANY_REPOSITORY, DRAFTING, Launch

_PLAIN = re.compile(r"\w[\w.+-]*", re.ASCII)  # llama.cpp puts a name into an address as it is
_OLLAMA_TAG = re.compile(r"\w[\w.-]{0,79}", re.ASCII)
_NO_MODEL = re.compile(r"mmproj|imatrix|mtp-")  # llama.cpp's tags pass over such names


@dataclass(frozen=True)
class Repository:
    """`files` names all its GGUF files, but for later shards."""

    name: str | None
    files: Sequence[str]

    @property
    def id(self) -> str:
        return self.name or ANY_REPOSITORY

    def servers(self, file: str, file_type: str, launch: Launch) -> list[str]:
        """llama.cpp fetches shards, the projector and a draft by itself, each by a word in its name."""
        if not _PLAIN.fullmatch(file) or "mmproj" in file:
            return []
        models = [name for name in self.files if not _NO_MODEL.search(name)]
        source = f"{self.id}:{file_type}" if _tag_finds(file_type, file, models) else None
        command = f"llama-server -hf {source or f'{self.id} --hf-file {file}'}"
        if not launch.draft or "mtp-" in file:
            return [command + launch.options]
        return [command, f"{command}{' --no-mmproj' * bool(launch.projector)} {DRAFTING}"]

    def ollama_name(self, file: str, file_type: str) -> str | None:
        """The Hub serves no shards. It does not say which of two files a type's tag gives."""
        if SHARD_NAME.fullmatch(file):
            return None
        tag = file_type if file_type != "COPY" and _tag_finds(file_type, file, self.files) else file
        return f"hf.co/{self.id}:{tag}" if _OLLAMA_TAG.fullmatch(tag) else None

    def download(self, files: Sequence[str]) -> str:
        """A first shard stands for all. `hf` takes names for patterns, and ignores --include beside them."""
        if all(_PLAIN.fullmatch(name) and not SHARD_NAME.fullmatch(name) for name in files):
            words = list(files)
        else:
            words = [f"--include={shlex.quote(_pattern(name))}" for name in files]
        return f"hf download {self.id} {' '.join(words)} --local-dir ."


def _tag_finds(tag: str, file: str, among: Sequence[str]) -> bool:
    """llama.cpp takes the first name that holds the tag before a dot or a dash: for F16, a BF16 file too."""
    found = [name for name in among if re.search(rf"{tag}[.-]", name, re.I)]
    return found == [file] and bool(re.search(rf"[.-]{tag}(-\d+-of-\d+)?(?-i:\.gguf)\Z", file, re.I))


def _pattern(name: str) -> str:
    if shard := SHARD_NAME.fullmatch(name):
        return f"{glob.escape(shard['prefix'])}-*-of-{shard['count']}{shard['suffix']}"
    return glob.escape(name)
