"""A GGUF file on the Hub, read by range requests: its header, and on demand its tensors."""

from dataclasses import dataclass
from pathlib import Path

from ggufkit.format.header import Header, IncompleteHeaderError, parse_header
from ggufkit.format.local_paths import without_local_paths
from ggufkit.format.model import Model
from ggufkit.format.reader import join_shards, read_shards
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.units import human_size
from ggufkit.sources.hub.tensors import HubTensors
from ggufkit.sources.location import HubFile

_FIRST_BYTES = 1 << 20
# Real headers are a small part of this. Without a limit, a damaged length would fetch the whole file.
_MOST_BYTES = 256 << 20


@dataclass(frozen=True)
class HubGguf(Model):
    """Its `files` are where the cache would have them."""

    tensor_counts: tuple[int, ...] = ()  # of each shard


def read_hub_headers(file: HubFile) -> list[Header]:
    """Each shard's header. Their paths, OWNER/REPO/NAME, are only for messages."""
    return _headers(_shards(file, reads_ahead=False))


def read_hub_model(file: HubFile, reads_ahead: bool) -> HubGguf:
    """As `read_model` gives it from a downloaded copy."""
    headers = _headers(shards := _shards(file, reads_ahead))
    metadata, repository = without_local_paths(join_shards(headers).metadata), file.repository
    tensors = {
        tensor.name: shards[header.path].tensor(tensor, header.data_start + tensor.offset)
        for header in headers
        for tensor in header.descriptors
    }
    files = tuple(repository.folder / header.path.relative_to(str(repository)) for header in headers)
    counts = tuple(len(header.descriptors) for header in headers)
    return HubGguf(metadata, tensors, files, f"{file.names[0]} of {repository.origin}", counts)


def _shards(file: HubFile, reads_ahead: bool) -> dict[Path, HubTensors]:
    shards = (HubTensors(file.repository, name, reads_ahead) for name in file.names)
    return {shard.path: shard for shard in shards}


def _headers(shards: dict[Path, HubTensors]) -> list[Header]:
    def read(path: Path) -> Header:
        data, stop = b"", _FIRST_BYTES
        while stop <= _MOST_BYTES:
            data += shards[path].read(len(data), stop)
            try:
                return parse_header(path, data, shards[path].size)
            except IncompleteHeaderError as short:
                stop = max(short.needed, 2 * stop)
        raise GgufkitError(f"{path} seems damaged: its header is too long to read ({human_size(stop)}).")

    return read_shards(read(next(iter(shards))), read, shards.__contains__)
