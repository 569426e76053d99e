"""Which file of an evaluation to take: as fields of the result, and in words for the terminal and cards."""

from collections.abc import Callable
from dataclasses import replace

from ggufkit.evaluate.ranking import Candidate, band_of, beaten_by, recommended
from ggufkit.pipeline.results import Batch, Evaluation, FileScore, ModelFile
from ggufkit.runtime.units import human_size


def error_of(file: FileScore) -> float:
    """What is zero for the reference. It is NaN for a file that is not finite."""
    errors = file.divergence, file.score_error, None if file.cosine is None else 1 - file.cosine
    return next((error for error in errors if error is not None), float("nan"))


def ranked(result: Evaluation) -> Evaluation:
    """With `quality`, `beaten_by` and `recommended`."""
    finite = [file for file in result.files if file.finite]
    candidates = {file.path: Candidate(file.size, error_of(file), file.chunk_errors) for file in finite}
    paths = {candidate: path for path, candidate in reversed(candidates.items())}

    def marked(file: FileScore) -> FileScore:
        if not file.finite:
            return file
        better = beaten_by(candidates[file.path], list(paths))
        return replace(
            file, quality=band_of(error_of(file), result.metric), beaten_by=paths[better] if better else None
        )

    best = recommended(list(paths), result.metric)
    return replace(result, files=tuple(map(marked, result.files)), recommended=paths[best] if best else None)


def example_of(batch: Batch) -> ModelFile:
    """The file that commands name: the recommended one, or the best, or without scores the middle one."""
    if (result := batch.evaluation) and (finite := [file for file in result.files if file.finite]):
        path = result.recommended or min(finite, key=error_of).path
        return next(file for file, score in zip(batch.files, result.files, strict=True) if score.path == path)
    return sorted(batch.files, key=lambda file: file.size)[(len(batch.files) - 1) // 2]


def recommendation(result: Evaluation, name: Callable[[FileScore], str]) -> list[str]:
    """The advice, and then the next steps up and down. No sentence begins with a name."""
    unbeaten = [file for file in result.files if file.finite and not file.beaten_by]
    if not unbeaten:
        return ["No file is recommended: the outputs are NaN or infinite."]
    if len(result.files) == 1:
        [only] = unbeaten
        verdict = ", so it is not recommended" * (not result.recommended)
        return [f"There is one file, of {human_size(only.size)}. Its quality is {only.quality}{verdict}."]

    def described(file: FileScore) -> str:
        return f"{name(file)} ({human_size(file.size)})"

    if not (chosen := next((file for file in unbeaten if file.path == result.recommended), None)):
        closest = described(min(unbeaten, key=error_of))
        return [
            f"No file is recommended: the quality of all is poor. The closest to the source is {closest}."
        ]
    if chosen.quality == "fair":
        sentences = [f"Take {described(chosen)}. Its quality is only fair, but no other file scores better."]
    else:
        sentences = [f"Take {described(chosen)}, the smallest file whose quality is at least good."]
    if chosen.quality != "excellent" and (better := [x for x in unbeaten if error_of(x) < error_of(chosen)]):
        excellent = [file for file in better if file.quality == "excellent"]
        step = min(excellent, key=lambda file: file.size) if excellent else min(better, key=error_of)
        reason = "whose quality is excellent" if excellent else "which scores best"
        sentences.append(f"With more memory, take {described(step)}, {reason}.")
    if smaller := [file for file in unbeaten if file.size < chosen.size and file.quality == "fair"]:
        step = min(smaller, key=lambda file: file.size)
        sentences.append(f"With less memory, take {described(step)}, whose quality is fair.")
    return sentences
