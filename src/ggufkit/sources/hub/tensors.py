"""The tensors of a file on the Hub, whose rows are fetched as they are read."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from ggufkit.format.model import Bytes, Tensor, TensorInfo
from ggufkit.sources.hub.session import current_session
from ggufkit.sources.location import Repository


class HubTensors:
    """Without `reads_ahead`, nothing is fetched but what is read. `path` is only for messages."""

    def __init__(self, repository: Repository, name: str, reads_ahead: bool = False) -> None:
        from ggufkit.sources.hub.ranges import RemoteFile  # imports huggingface_hub

        session = current_session()
        self._file = RemoteFile(str(repository), name, repository.commit, session, repository.reporter)
        self._read_ahead = session.read_ahead if reads_ahead else None
        self.path, self.read = Path(str(repository), name), self._file.read

    @property
    def size(self) -> int:
        return self._file.size

    def tensor(self, info: TensorInfo, offset: int, stripe: int = 0) -> Tensor:
        """The caller checks that it lies within the file. `stripe` is as for `ReadAhead.reader`."""
        fetch: Callable[[int, int], Bytes] = self._exactly
        if self._read_ahead:
            fetch = self._read_ahead.reader(info.name, self.read, offset, info.byte_count, stripe)

        def read(start: int, stop: int) -> Bytes:
            data = fetch(offset + start * info.row_bytes, offset + stop * info.row_bytes)
            return data.reshape(stop - start, info.row_bytes)

        return Tensor(info.name, info.shape, info.type, read, is_remote=True)

    def _exactly(self, start: int, stop: int) -> Bytes:
        return np.frombuffer(self.read(start, stop), np.uint8)
