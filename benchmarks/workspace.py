"""What the benchmarks share: running whole processes, and a folder that keeps llama.cpp's slow results."""

import argparse
import hashlib
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cache, cached_property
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


def shown(cost):
    seconds = f"{cost.seconds:,.0f}" if cost.seconds >= 100 else f"{cost.seconds:.3g}"
    return f"{seconds} s, {cost.peak_mb:,.0f} MB"


def predicted(command):
    """The cost that one of our commands expects."""
    printed = subprocess.check_output([*map(str, command), "--dry-run", "--json", "-q"])
    estimate = json.loads(printed)["estimate"]
    return Cost(estimate["seconds"], estimate["memory"] / 1e6)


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


def generated(path, maker, *arguments):
    if not path.exists():
        python("-m", "benchmarks.inputs", maker, path, *arguments)
    return path


def in_child(function, *arguments):
    """Keeps this process small, for `measure`."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


@contextmanager
def whole(path):
    """A name to write under, so that an interrupted run leaves no half of a file to be kept."""
    path.parent.mkdir(parents=True, exist_ok=True)
    yield (partial := path.with_name(f"partial-{path.name}"))
    partial.replace(path)


def write_json(path, value):
    with whole(path) as partial:
        partial.write_text(json.dumps(value))


def progress(message):
    print(time.strftime("%H:%M"), message, file=sys.stderr, flush=True)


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

    def first_layers(self, count):
        return generated(self.folder / f"layers-{count}.gguf", "first_layers", self.f16, count)

    def made(self, path, *command):
        """The output of one of our commands, which runs unless it is there."""
        if not path.exists():
            progress(f"Making {path.name}")
            measure([*GGUF, *command, "-t", self.threads, "-o", path])
        return path

    def imatrix_command(self, text):
        return ["imatrix", self.f16, "-f", text, "--chunks", self.options.chunks]

    def imatrix(self, text=None):
        """With only what llama-imatrix would write: the legacy format has no room for more."""
        text = text or self.text
        path = self.folder / f"imatrix-{digest(text)}-{self.options.chunks}.gguf"
        if not path.exists():
            legacy = self.made(
                path.with_suffix(".dat"), *self.imatrix_command(text), "--output-format", "dat"
            )
            self.made(path, "imatrix", "--in-file", legacy)
        return path

    def kept(self, name, compute):
        """Another program's result, as JSON."""
        path = self.folder / f"{name}.json"
        if self.options.fresh or not path.exists():
            write_json(path, compute())
        return json.loads(path.read_text())

    def llama_quantize(self, preset, source=None, imatrix=None):
        """llama-quantize's file and its cost."""
        source, weights = source or self.f16, ["--imatrix", imatrix] if imatrix else []
        path = self.folder / f"theirs-{source.stem}-{preset}-{imatrix.stem if imatrix else 'plain'}.gguf"
        name = f"{path.stem}-{self.threads}"

        def run():
            progress(f"Making {path.name}")
            with whole(path) as partial:
                command = self.llama.command(
                    "llama-quantize", *weights, source, partial, preset, self.threads
                )
                return asdict(measure(command, [source], partial))

        if not path.exists():
            (self.folder / f"{name}.json").unlink(missing_ok=True)
        return path, Cost(**self.kept(name, run))

    def our_quantize(self, preset, source=None, imatrix=None, repeats=1):
        source, path = source or self.f16, self.folder / "ours.gguf"
        weights = ["--imatrix", imatrix, "--allow-other-imatrix"] if imatrix else []
        return path, measure(
            [*GGUF, "quantize", *weights, source, path, preset, self.threads], [source], path, repeats
        )


def digest(path):
    status = Path(path).stat()
    return _digest(Path(path).absolute(), status.st_size, status.st_mtime_ns)


@cache
def _digest(path, size, modified):
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:8]


def key_of(value):
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
