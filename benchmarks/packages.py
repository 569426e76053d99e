"""The data files of Debian and PyPI packages, which are downloaded but not installed."""

import io
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path, PurePosixPath


@dataclass(frozen=True)
class Package:
    name: str
    version: str = ""  # PyPI's packages have one. Debian's are those of the machine's release.
    sdist: bool = False

    def __str__(self):
        return f"PyPI's `{self.name}` {self.version}" if self.version else f"Debian's `{self.name}`"

    def archive(self, folder):
        own = folder / f"{self.name}{self.version and '-'}{self.version}"
        if found := sorted(own.glob("*")):
            return found[0]
        if self.version:
            form = ["--no-binary" if self.sdist else "--only-binary", self.name]
            command = [sys.executable, "-m", "pip", "download", "--no-deps", *form]
            command.append(f"{self.name}=={self.version}")
        elif shutil.which("apt-get"):
            command = ["apt-get", "download", self.name]
        else:
            sys.exit(f"There is no apt-get here. Put the .deb file of {self} in {own}.")
        own.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            done = subprocess.run(command, cwd=scratch, capture_output=True, text=True, check=False)
            if done.returncode:
                hint = "" if self.version else "Run `apt-get update` first."
                sys.exit(f"Cannot download {self}:\n{done.stderr[-2000:]}{hint}")
            [path] = Path(scratch).iterdir()
            return path.rename(own / path.name)

    def files(self, folder, patterns):
        """The bytes of the files whose paths end in one of the patterns, by path."""
        path = self.archive(folder)

        def wanted(name):
            return any(PurePosixPath(name).match(pattern) for pattern in patterns)

        if path.suffix == ".whl":
            with zipfile.ZipFile(path) as wheel:
                found = {name: wheel.read(name) for name in wheel.namelist() if wanted(name)}
        else:
            with tarfile.open(fileobj=io.BytesIO(_tar_bytes(path))) as tar:
                found = {m.name: tar.extractfile(m).read() for m in tar if m.isfile() and wanted(m.name)}
        if not found:
            sys.exit(f"{path} has no file that matches {' or '.join(patterns)}.")
        return dict(sorted(found.items()))


def _tar_bytes(path):
    if path.suffix != ".deb":
        return path.read_bytes()
    if not shutil.which("dpkg-deb"):
        sys.exit(f"Reading {path} needs dpkg-deb, which is part of dpkg.")
    return subprocess.check_output(["dpkg-deb", "--fsys-tarfile", path])
