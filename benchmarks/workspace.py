"""What the benchmarks share: running whole processes, and a folder that keeps llama.cpp's slow results."""

import argparse
import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

from fixtures.llama_cpp import LlamaCpp
from ggufkit.corpus.shipped import calibration_text

# An installed package has its bytecode, so an editable one must be allowed to write it.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
GGUF = [str(Path(sys.executable).with_name("gguf"))]


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_mb: float  # maximum resident size, mapped pages included


def measure(command, reads=(), writes=None, repeats=1):
    """The median run of a process, each started with its inputs in the page cache and nothing left to flush.

    A child's peak starts at its parent's size, so benchmarks do their own heavy work in children too.
    """
    costs = []
    for _ in range(repeats):
        if writes:
            Path(writes).unlink(missing_ok=True)
        for path in reads:
            with Path(path).open("rb") as file:
                while file.read(1 << 22):
                    pass
        os.sync()
        with tempfile.TemporaryFile() as log:
            start = time.perf_counter()
            process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=log)
            _, status, usage = os.wait4(process.pid, 0)
            seconds, process.returncode = time.perf_counter() - start, status
            if status:
                log.seek(0)
                sys.exit(f"{command} failed:\n{log.read().decode(errors='replace')[-2000:]}")
        costs.append(Cost(seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6))
    return Cost(sorted(cost.seconds for cost in costs)[repeats // 2], max(cost.peak_mb for cost in costs))


def python(*arguments):
    """What a child Python prints."""
    return subprocess.run(
        [sys.executable, *map(str, arguments)], check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def heading(*cells):
    row(*cells)
    row(*["---"] * len(cells))


def arguments(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="a folder or a Hub id")
    parser.add_argument("--text", type=Path, help="calibration text (default: the shipped text)")
    parser.add_argument("--chunks", type=int, default=16)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--work-dir", type=Path, default=Path(".cache/benchmarks"))
    parser.add_argument("--fresh", action="store_true", help="ignore the kept results of other programs")
    return parser


class Workspace:
    def __init__(self, options):
        self.options = options
        self.threads = options.threads
        self.folder = options.work_dir / Path(options.model).name
        self.folder.mkdir(parents=True, exist_ok=True)
        self.text = options.text or self.shipped_text

    @cached_property
    def llama(self):
        return LlamaCpp.find()

    @cached_property
    def shipped_text(self):
        path = self.folder / "shipped.txt"
        path.write_bytes(calibration_text().encode())
        return path

    @cached_property
    def checkpoint(self):
        if Path(self.options.model).is_dir():
            return Path(self.options.model)
        fetch = (
            "import sys, huggingface_hub as hub\n"
            "print(hub.snapshot_download(sys.argv[1], allow_patterns=sys.argv[2:]))"
        )
        return Path(
            python(
                "-c", fetch, self.options.model, "*.json", "*.txt", "*.model", "model*.safetensors"
            ).strip()
        )

    @cached_property
    def f16(self):
        path = self.folder / "f16.gguf"
        return path if path.exists() else self.made(path, "convert", self.checkpoint, "--outtype", "f16")

    def made(self, path, *command):
        """The output of one of our commands, which runs unless it is there."""
        if not path.exists():
            measure([*GGUF, *command, "-t", self.threads, "-o", path])
        return path

    def imatrix_command(self, text):
        return ["imatrix", self.f16, "-f", text, "--chunks", self.options.chunks]

    def imatrix(self, text=None):
        text = text or self.text
        return self.made(
            self.folder / f"imatrix-{digest(text)}-{self.options.chunks}.gguf", *self.imatrix_command(text)
        )

    def kept(self, name, compute):
        """Another program's result, as JSON."""
        path = self.folder / f"{name}.json"
        if self.options.fresh or not path.exists():
            path.write_text(json.dumps(compute()))
        return json.loads(path.read_text())

    def llama_quantize(self, preset, source=None, weighted=True):
        """llama-quantize's file and its cost."""
        source = source or self.f16
        weights = ["--imatrix", self.imatrix()] if weighted else []
        path = (
            self.folder / f"theirs-{source.stem}-{preset}-{self.imatrix().stem if weighted else 'plain'}.gguf"
        )
        command = self.llama.command("llama-quantize", *weights, source, path, preset, self.threads)
        cost = self.kept(f"{path.stem}-{self.threads}", lambda: asdict(measure(command, [source], path)))
        return path, Cost(**cost)

    def our_quantize(self, preset, source=None, imatrix=None, repeats=1):
        source, path = source or self.f16, self.folder / "ours.gguf"
        weights = ["--imatrix", imatrix, "--allow-other-imatrix"] if imatrix else []
        return path, measure(
            [*GGUF, "quantize", *weights, source, path, preset, self.threads], [source], path, repeats
        )


def digest(path):
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:8]
