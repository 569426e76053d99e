"""The ways of making a file that are compared with llama-quantize. Each file is made once for a label."""

import json
from dataclasses import asdict, dataclass
from importlib.resources import files
from pathlib import Path

from benchmarks.workspace import GGUF, Cost, digest, key_of, measure, progress, write_json

_BEST, _TARGET = ["--effort", "best"], ["--target-size"]
_OPTIONS = {
    "plain": [],
    "imatrix": ["--imatrix"],
    "calibrate": ["--calibrate"],
    "target": _TARGET,
    "best": _BEST,
    "best-target": _BEST + _TARGET,
}
_THEIR_TEXT = "-their-text"  # we calibrate on --text and --chunks, and on nothing else
OUR_TEXT = "our-text"  # llama-quantize gets an imatrix of the shipped text
_CALIBRATED = ("calibrate", "target", "best", "best-target")
MODES = [*_OPTIONS, *(mode + _THEIR_TEXT for mode in _CALIBRATED), OUR_TEXT]


@dataclass(frozen=True)
class File:
    path: Path
    cost: Cost | None = None  # of the run that made it, unless that had been interrupted
    among: int = 1  # the files of that run


def add_options(parser):
    parser.add_argument("--label", help="our files are kept under it (default: a digest of ggufkit's code)")
    parser.add_argument(
        "--shipped-chunks",
        type=int,
        help=f"-1 for all (default: each effort's own, and --chunks for {OUR_TEXT})",
    )
    parser.add_argument("--share-sensitivities", action="store_true", help="among runs, which spoils times")


def code_digest():
    root = Path(str(files("ggufkit")))
    # Some subpackages are symbolic links, which a recursive pattern does not follow.
    paths = {path for top in root.iterdir() for path in (top, *top.glob("**/*"))}
    sources = sorted(path for path in paths if path.is_file() and "__pycache__" not in path.parts)
    return key_of([digest(path) for path in sources])[:8]


def title(mode):
    if mode == OUR_TEXT:
        return "`llama-quantize` with our text"
    options = " ".join(_OPTIONS[mode.removesuffix(_THEIR_TEXT)])
    return (f"`{options}`" if options else "no imatrix") + (" with its text" if _THEIR_TEXT in mode else "")


class Maker:
    def __init__(self, space):
        self.space = space
        self.label = space.options.label or code_digest()

    def baseline(self, preset, weighted=True):
        return File(*self.space.llama_quantize(preset, imatrix=self.space.imatrix() if weighted else None))

    def files(self, mode, presets):
        """By preset. Those that are missing come from one run, which goes on if it was interrupted."""
        if mode == OUR_TEXT:
            imatrix = self._shipped_imatrix()
            return {name: File(*self.space.llama_quantize(name, imatrix=imatrix)) for name in presets}
        folder = self.folder(mode)
        paths = {preset: folder / f"{preset}.gguf" for preset in presets}
        records = {preset: path.with_suffix(".json") for preset, path in paths.items()}
        if missing := [name for name in paths if not (paths[name].exists() and records[name].exists())]:
            cost = self._run(mode, missing, folder)
            for preset in missing:
                write_json(records[preset], [cost and asdict(cost), len(missing)])
        runs = {preset: json.loads(record.read_bytes()) for preset, record in records.items()}
        return {name: File(paths[name], cost and Cost(**cost), among) for name, (cost, among) in runs.items()}

    def folder(self, mode):
        space, uses_text = self.space, mode == "imatrix" or _THEIR_TEXT in mode
        text = f"-{digest(space.text)}-{space.options.chunks}" if uses_text else ""
        if chunks := self._shipped_chunks(mode):
            text = f"-shipped-{chunks}"
        return space.folder / f"ours-{self.label}" / f"{mode}{text}"

    def _shipped_chunks(self, mode):
        """In place of the default, for a mode that calibrates on the shipped text."""
        return self.space.options.shipped_chunks if mode in _CALIBRATED else None

    def _run(self, mode, presets, folder):
        space, options = self.space, _OPTIONS[mode.removesuffix(_THEIR_TEXT)]
        command = [*GGUF, "quantize", space.f16, "-t", space.threads, "-o", folder / "{FTYPE}.gguf", *options]
        command += [space.imatrix()] if mode == "imatrix" else []
        command.append(",".join(presets))
        if _THEIR_TEXT in mode:
            command += ["-f", space.text, "--chunks", space.options.chunks, "--only-my-text"]
        if chunks := self._shipped_chunks(mode):
            command += ["--chunks", chunks]
        if space.options.share_sensitivities and {*options} & {*_BEST, *_TARGET}:
            command += ["--cache-dir", folder.parent / "cache"]
        if len(presets) == 1:  # a list skips its finished files
            command.append("--force")
        folder.mkdir(parents=True, exist_ok=True)
        was_interrupted = (running := folder / "running").exists()
        running.touch()
        progress(f"Making {', '.join(presets)} in {folder}")
        cost = measure(command, [space.f16])
        running.unlink()
        return None if was_interrupted else cost

    def _shipped_imatrix(self):
        space, chunks = self.space, self.space.options.shipped_chunks or self.space.options.chunks
        path = space.folder / f"imatrix-shipped-{digest(space.shipped_text)}-{chunks}.gguf"
        return space.made(path, "imatrix", space.f16, "--chunks", chunks)
