"""Resolving what the user calls MODEL: a GGUF file or a checkpoint, here or on the Hub."""

import glob
import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from ggufkit.runtime.errors import GgufkitError, UsageError, file_errors, listing
from ggufkit.runtime.paths import user_path
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.hub.address import HUB_ID, HubAddress, parse_address
from ggufkit.sources.hub.gguf_files import gguf_sets, main_models, tagged
from ggufkit.sources.hub.session import current_session

_PathOrId = str | os.PathLike[str]
_FILE_SUFFIXES = (".gguf", ".dat", ".imatrix", ".safetensors", ".json", ".bin")
_CHECKPOINT_FILE = re.compile(r".*\.(safetensors|json|pth?|ckpt)|(pytorch|adapter)_model.*\.bin", re.I)
_CONFIGS = ("config.json", "adapter_config.json", "generation_config.json")


@dataclass(frozen=True)
class Repository:
    """A checkpoint's folder. For one on the Hub, it holds only the files fetched so far.

    `remote` lists the files on the Hub. It is None for a folder here, and when only the cache can be read.
    """

    folder: Path
    reporter: Reporter
    hub_id: str | None = None
    remote: tuple[str, ...] | None = None
    family: str | None = None  # the one to take the model for, if its class is unknown
    _missed: set[str] = field(default_factory=set, compare=False, repr=False)

    def __str__(self) -> str:
        return self.hub_id or str(self.folder)

    @property
    def name(self) -> str:
        folder = self.folder.resolve()
        if folder.parent.name == "snapshots" and folder.parents[1].name.startswith("models--"):
            return folder.parents[1].name.rpartition("--")[2]  # the Hub's cache names the folder by commit
        return folder.name

    @property
    def commit(self) -> str:
        """On the Hub, the folder is named by its commit, so a push meanwhile cannot mix two revisions."""
        return self.folder.name

    @property
    def origin(self) -> str:
        return f"{self} at commit {self.commit}"

    @property
    def offline_hint(self) -> str:
        cached = self.hub_id and self.remote is None
        return "Only the cache could be read. Run this once where the Hub can be reached." if cached else ""

    def names(self) -> list[str]:
        """The files at the top of the repository, fetched or not."""
        if self.remote is not None:
            return [name for name in self.remote if "/" not in name]
        with file_errors("read", self.folder):
            return sorted(path.name for path in self.folder.iterdir() if path.is_file())

    def has(self, name: str) -> bool:
        return os.path.isfile(self.folder / name) if self.remote is None else name in self.remote  # noqa: PTH113 (never raises)

    def lacks(self, names: Sequence[str]) -> bool:
        """Whether any of these is on the Hub alone. Offline, the cached files are all that there are."""
        return self.remote is not None and not all((self.folder / name).exists() for name in names)

    def fetch(self, patterns: Sequence[str]) -> None:
        if not self.hub_id:
            return
        from ggufkit.sources.hub import client

        commit = self.commit
        if self.remote is None:
            unseen = [pattern for pattern in patterns if pattern not in self._missed]
            if missed := [pattern for pattern in unseen if not client.cached(self.hub_id, commit, [pattern])]:
                self._missed.update(missed)
                names = listing(missed)
                self.reporter.warn(f"Going on without files of {self} that are not cached: {names}.")
            return
        wanted = [name for name in self.remote if any(fnmatchcase(name, pattern) for pattern in patterns)]
        if absent := [name for name in wanted if not (self.folder / name).exists()]:
            client.download(self.hub_id, absent, commit, self.reporter)

    def fetch_named(self, *names: str) -> list[Path]:
        self.fetch([glob.escape(name) for name in names])
        return [self.folder / name for name in names]


@dataclass(frozen=True)
class HubFile:
    """A GGUF file on the Hub, or the shards of a set, whether fetched or not."""

    repository: Repository
    names: list[str]

    @property
    def is_cached(self) -> bool:
        return not self.repository.lacks(self.names)

    def fetch(self) -> Path:
        return self.repository.fetch_named(*self.names)[0]


def locate(model: _PathOrId, reporter: Reporter, revision: str | None = None) -> Path | Repository:
    """The path of a GGUF file, or a checkpoint whose configuration has been fetched."""
    found = find(model, reporter, revision)
    return found.fetch() if isinstance(found, HubFile) else found


def find(model: _PathOrId, reporter: Reporter, revision: str | None = None) -> Path | Repository | HubFile:
    """As `locate`, but a GGUF file on the Hub is left there."""
    path = user_path(model)
    with file_errors("read", path):
        is_folder, exists = path.is_dir(), path.exists()
    if exists and revision:
        raise UsageError(f"--revision applies to a Hugging Face id, and {path} is on disk.")
    if is_folder:
        return Repository(path, reporter)
    if exists and _CHECKPOINT_FILE.fullmatch(path.name):
        raise GgufkitError(
            f"{path} is not a GGUF file, but may be part of a checkpoint.", "Pass its folder instead."
        )
    if exists:
        return path
    if address := parse_address(os.fspath(model)):
        return _at_address(address, revision, reporter)
    hub_id = HUB_ID.fullmatch(model) if isinstance(model, str) else None
    if not hub_id or (path.suffix.lower() in _FILE_SUFFIXES and not hub_id["tag"]):
        raise GgufkitError(f"{path} does not exist: there is no such file or folder.")
    return _at_address(HubAddress(hub_id["repository"], hub_id["tag"]), revision, reporter)


def names_a_repository(model: str) -> bool:
    """Whether `find` would give a folder or a whole repository. The Hub is not asked."""
    if os.path.lexists(path := user_path(model)):
        return os.path.isdir(path)  # noqa: PTH112 (never raises)
    if address := parse_address(model):
        return not address.tag and not address.path
    hub_id = HUB_ID.fullmatch(model)
    return hub_id is not None and not hub_id["tag"] and path.suffix.lower() not in _FILE_SUFFIXES


def hub_repository(
    hub_id: str, revision: str | None, reporter: Reporter, first: Sequence[str] = _CONFIGS
) -> Repository:
    """The repository with the files `first` fetched. If the Hub does not answer, the cache is used."""
    from ggufkit.sources.hub import client

    listings = current_session().listings
    if listed := listings.get((hub_id, revision)):
        revision = listed[0]
    try:
        commit, remote = listed or listings.setdefault(
            (hub_id, revision), client.list_files(hub_id, revision, reporter)
        )
    except GgufkitError:
        if not (folder := client.cached(hub_id, revision)):
            raise
        reporter.note(f"The Hub is offline or does not give {hub_id}, so the cached copy is used.")
        repository = Repository(folder, reporter, hub_id)
        repository.fetch(first)
        return repository
    folder = client.download(hub_id, [name for name in first if name in remote], revision, reporter, commit)
    client.save_file_list(folder, remote)
    return Repository(folder, reporter, hub_id, tuple(remote))


def _at_address(address: HubAddress, revision: str | None, reporter: Reporter) -> Repository | HubFile:
    if revision and address.revision not in (None, revision):
        raise UsageError(
            f"The address names the revision {address.revision}, and --revision names {revision}."
        )
    revision = revision or address.revision
    if not address.tag and not address.path:
        return hub_repository(address.repository, revision, reporter)
    repository = hub_repository(address.repository, revision, reporter, ())
    folder, path = repository.folder, address.path
    names = repository.remote or sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*.*"))
    sets = gguf_sets(names)
    if address.tag:
        return _tagged_file(repository, sets, address.tag)
    if shards := next((shards for shards in sets.values() if path in shards), None):
        return HubFile(repository, shards)
    if len(inside := main_models(stem for stem in sets if stem.startswith(f"{path}/"))) == 1:
        return HubFile(repository, sets[inside[0]])
    if path in names and "/" not in path:  # the page of one of the checkpoint's files
        repository.fetch(_CONFIGS)
        return repository
    if path not in names and not any(name.startswith(f"{path}/") for name in names):
        raise GgufkitError(f"{repository} has no file or folder named {path}.", repository.offline_hint)
    inner = PurePosixPath(path).parent.as_posix() if path in names else path
    command = ["hf", "download", str(repository), "--include", f"{inner}/*", "--local-dir", "."]
    command += ["--revision", revision] if revision else []
    raise GgufkitError(
        f"{path} in {repository} is neither one GGUF file nor the top of a checkpoint.",
        f"Download it, and pass its path: {shlex.join(command)}",
    )


def _tagged_file(repository: Repository, sets: dict[str, list[str]], tag: str) -> HubFile:
    if not (found := tagged(sets, tag)):
        offered = list(dict.fromkeys(re.split(r"[-./]", stem)[-1] for stem in main_models(sets)))
        raise GgufkitError(
            f"{repository}:{tag} matches no GGUF file of that repository.",
            repository.offline_hint
            or (f"It has {listing(offered, 30)}." if offered else f"It has none: leave out :{tag}."),
        )
    if len(found) > 1:
        raise GgufkitError(
            f"{repository}:{tag} matches several files: {listing([sets[stem][0] for stem in found])}.",
            "Give more of the name after the colon, or the address of the file's page.",
        )
    return HubFile(repository, sets[found[0]])
