"""The closing message of a command that writes a model."""

from __future__ import annotations

import glob
import os
import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ggufkit.cli.terminal import columns, show, show_json
from ggufkit.runtime.units import human_count, human_duration, human_size, plural

if TYPE_CHECKING:  # --help does without them
    from ggufkit import Batch, Estimate, ModelFile, Shard

PURPOSE_NOTES = {
    "encoder-decoder": "This is an encoder-decoder model: run it with llama-completion. "
    "llama-cli, llama-server and bindings that never run the encoder "
    'give nonsense, or fail with "call llama_encode() first".',
    "embedding": "This is an embedding model: run it with llama-embedding, or llama-server --embeddings.",
    "reranker": "This is a reranker: it scores how well a document answers a query, and cannot generate. "
    "Run it with llama-server --reranking.",
    "projector": "This is a projector (mmproj): it gives a text model its images or sounds. "
    "Pass it to llama-server with --mmproj.",
    "draft": "This is a draft: a text model's multi-token prediction (MTP) layer, which does not run alone. "
    "Pass it to llama-server with -md and --spec-type draft-mtp.",
    "adapter": "This is a LoRA adapter, which runs only with its base. Pass it to llama-server with --lora.",
}


def shape_text(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape))


def shell_path(path: Path | str) -> str:
    """A path as one word of a command, which no program takes for an option."""
    return shell_word(f"./{path}" if str(path).startswith("-") else str(path))


def shell_word(text: str) -> str:
    """Windows' shells know only double quotes, which none of its file names can hold."""
    return f'"{text}"' if os.name == "nt" else shlex.quote(text)


def size_text(size: int) -> str:
    return f"{human_size(size)} ({size:,} bytes)"


def shard_lines(shards: Sequence[Shard]) -> list[str]:
    rows = [
        (str(shard.path), size_text(shard.size), plural(shard.tensor_count, "tensor")) for shard in shards
    ]
    return columns(rows, right=[1, 2])


def estimate_lines(estimate: Estimate | None) -> list[str]:
    if not estimate:
        return []
    line = f"  estimated: {human_duration(estimate.seconds)}, {human_size(estimate.memory)} of memory"
    return [f"{line}, {human_size(estimate.disk)} of working disk" if estimate.disk else line]


def _check_lines(result: ModelFile) -> list[str]:
    if not (check := result.check):
        return []
    if check.delivered == "preset":
        return [f"  plain {check.preset}, which scored better than the measured file"]
    beside = f" (plain {check.preset}: {check.plain:.3g})" if check.plain is not None else ""
    return [f"  {check.metric} on {check.text} text: {check.measured:.3g}{beside}"]


def _tensor_table(file: ModelFile) -> list[str]:
    rows = [
        (t.name, shape_text(t.shape), t.source_type, t.type, human_size(t.size), t.reason)
        for t in file.tensors
    ]
    return columns([("tensor", "shape", "from", "to", "size", "reason"), *rows], right=[4], indent="")


def report_model(result: ModelFile, dry_run: bool, as_json: bool) -> None:
    if as_json:
        show_json(result)
        return
    if dry_run and result.tensors:
        for file in (result, *result.other_files):
            show(*_tensor_table(file), "")
    verb, size = _verb(result, dry_run), size_text(result.size)
    if len(result.shards) > 1:
        show(f"{verb} {len(result.shards):,} shards", *shard_lines(result.shards))
    else:
        show(f"{verb} {result.path}")
    if not result.tensors:
        show(f"  {size}, vocabulary only")
        return
    counts = Counter(tensor.type for tensor in result.tensors)
    types = ", ".join(f"{count} {name}" for name, count in counts.most_common())
    parameters = human_count(result.parameters)
    show(
        f"  {size}, {parameters} parameters, {result.bits_per_weight:.2f} bits per weight",
        f"  {len(result.tensors):,} tensors: {types}",
        *estimate_lines(result.estimate),
        *_check_lines(result),
    )
    rows = _other_rows([result], dry_run)
    for other, (state, path, size) in zip(result.other_files, rows, strict=True):
        show(f"{state} {path}", f"  {size}, the {other.purpose}, {other.bits_per_weight:.2f} bits per weight")
    if not dry_run:
        show(*_ways_to_run(result))


def report_batch(batch: Batch, dry_run: bool, as_json: bool) -> None:
    if as_json:
        show_json(batch)
        return
    verb, rows = "Would write" if dry_run else "Wrote", []
    for file in batch.files:
        state = "Finished already" if file.path in batch.skipped else verb
        rows += [(state, str(shard.path), size_text(shard.size)) for shard in file.shards]
    rows += _other_rows(batch.files, dry_run)
    show(*columns(rows, right=[2], indent=""), *estimate_lines(batch.estimate))
    if batch.imatrix:
        show(f"Importance matrix: {batch.imatrix}")
    if batch.card:
        show(f"Model card: {batch.card}")
    if not dry_run:
        _close_batch(batch)


def _close_batch(batch: Batch) -> None:
    from ggufkit.cli.scores import show_scores  # imports numpy
    from ggufkit.pipeline.advice import example_of
    from ggufkit.publish.launch import ANY_REPOSITORY

    if batch.evaluation:
        show("")
        show_scores(batch.evaluation, [file.path.name for file in batch.evaluation.files])
    show(*_ways_to_run(example_of(batch)))
    if batch.card and batch.uploads:
        # Each file is named, because the folder may hold private ones, or files of older weights.
        names = (f"--include {shell_word(glob.escape(path.name))}" for path in batch.uploads)
        repository = batch.repo or ANY_REPOSITORY
        upload = f"hf upload {repository} {shell_path(batch.card.parent)} . {' '.join(names)}"
        if not batch.repo:
            show("", f"The card's commands say {repository}. Run this again with --repo to name yours.")
        show("", "Read the card, then publish this run's files:", f"  {upload}")


def _other_rows(files: Sequence[ModelFile], dry_run: bool) -> list[tuple[str, str, str]]:
    """A projector serves several models, and is listed once."""
    others = {other.path: other for file in files for other in file.other_files}.values()
    return [(_verb(other, dry_run), str(other.path), size_text(other.size)) for other in others]


def _verb(file: ModelFile, dry_run: bool) -> str:
    """The same projector or draft may be there already."""
    return "Would write" if dry_run else "Wrote" if file.written else "Kept"


def _ways_to_run(result: ModelFile) -> list[str]:
    from ggufkit.cli.running import ways_to_run  # imports numpy

    return ways_to_run(result)
