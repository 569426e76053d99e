"""What the checks of every kind of file are given."""

from dataclasses import dataclass, replace
from pathlib import Path

from ggufkit.format.header import Header, read_header
from ggufkit.format.model import Model
from ggufkit.format.reader import join_shards, read_shards
from ggufkit.pipeline.specs import StrPath
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.location import Repository
from ggufkit.verify.programs import LlamaPrograms

NO_SOURCE = "no --source was given"


@dataclass(frozen=True)
class VerifyJob:
    """`origin` is the source, as a GGUF file or a checkpoint, and `base` that of an adapter's checkpoint."""

    path: Path
    headers: list[Header]
    model: Model
    origin: Path | Repository | None
    base: StrPath | None
    programs: LlamaPrograms
    threads: int
    reporter: Reporter
    text: Path | None = None  # the text model, when this is a file that was found beside it

    def beside(self, path: Path) -> "VerifyJob":
        """For the projector or the draft of this text model."""
        headers = read_shards(read_header(path))
        return replace(self, path=path, headers=headers, model=join_shards(headers), text=self.path)
