"""What each output was made from, and its checksums, so that a later run knows its own finished work."""

import hashlib
import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ggufkit.format.shards import Split, earlier_files
from ggufkit.runtime.errors import file_errors
from ggufkit.runtime.output import Output, write_whole
from ggufkit.runtime.progress import Reporter
from ggufkit.runtime.threads import in_order

_FOLDER = ".ggufkit"


def _checksum(path: Path) -> str:
    with file_errors("read", path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _record_path(output: Path) -> Path:
    return output.parent / _FOLDER / f"{output.name}.json"


def _read_record(output: Path) -> dict[str, Any]:
    """One that cannot be read vouches for nothing, which is safe."""
    try:
        record = json.loads(_record_path(output).read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return record if isinstance(record, dict) else {}


def is_recorded(output: Path) -> bool:
    return output.exists() and bool(_read_record(output))


@dataclass
class Ledger:
    """Each output has its own record, so runs that share a folder do not undo each other's."""

    threads: int
    reporter: Reporter
    checksums: dict[Path, str] = field(default_factory=dict)  # of the files last read

    def objection(self, output: Path, split: Split | None, recipe: Callable[[], str]) -> str | None:
        """Why the files that are there are not this recipe's. The recipe is asked for only if need be."""
        record, files = _read_record(output), earlier_files(output, split)
        if not record or not all(path.is_file() for path in files):
            return "was not made by an earlier run of this kind"
        if record.get("recipe") != recipe():
            return "was made from other inputs or options, or by another version of ggufkit"
        return None if record.get("sha256") == self._read(files) else "has changed since it was written"

    def record(self, output: Path, files: Sequence[Path], recipe: str) -> None:
        path, record = _record_path(output), {"recipe": recipe, "sha256": self._read(files)}
        with file_errors("write", path):
            path.parent.mkdir(exist_ok=True)
        write_whole(Output(path, overwrite=True), json.dumps(record, indent=2).encode())

    def _read(self, files: Sequence[Path]) -> dict[str, str]:
        if files:
            advance = self.reporter.task(f"Checksumming {files[0].name}", len(files))
            with ThreadPoolExecutor(self.threads) as pool:
                for path, checksum in zip(files, in_order(pool, _checksum, files, self.threads), strict=True):
                    self.checksums[path] = checksum
                    advance(1)
        return {path.name: self.checksums[path] for path in files}
