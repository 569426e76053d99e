"""Scoring a batch's files, and writing their model card and its plot."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path

from ggufkit.evaluate.comparable import require_scorable
from ggufkit.evaluate.plot import check_plot
from ggufkit.format.model import Model
from ggufkit.format.reader import read_model
from ggufkit.pipeline.calibration import open_corpus
from ggufkit.pipeline.evaluate import evaluate
from ggufkit.pipeline.quantize.card_facts import measurement_of, model_rows, row_of
from ggufkit.pipeline.quantize.job import QuantizePlan
from ggufkit.pipeline.quantize.manifest import Manifest
from ggufkit.pipeline.results import Batch, Evaluation, ModelFile
from ggufkit.pipeline.score_plot import plot_evaluation
from ggufkit.pipeline.specs import Calibration
from ggufkit.publish.card.front_matter import license_file, text_of
from ggufkit.publish.card.page import model_card
from ggufkit.publish.ollama.config import hub_files
from ggufkit.runtime.errors import GgufkitError, UsageError
from ggufkit.runtime.paths import user_path
from ggufkit.runtime.progress import Reporter
from ggufkit.runtime.text import read_bytes
from ggufkit.sources.hub.address import HUB_ID, parse_address
from ggufkit.storage.disks import disk_folder
from ggufkit.storage.output import Output, write_whole

CARD_NAME, _PLOT_NAME = "README.md", "divergence.png"


def check_text(text: Calibration, calibration: Calibration, reporter: Reporter) -> Calibration:
    """Finds a bad text before the work. A user's text takes the calibration's encoding and columns."""
    if text.has_text:
        text = replace(text, encoding=calibration.encoding, columns=calibration.columns)
    try:
        open_corpus(text, reporter, for_evaluation=True)
    except GgufkitError:
        if not (text.columns and calibration.has_text):
            raise
        text = replace(text, columns=None)  # only the calibration text need have them
        open_corpus(text, reporter, for_evaluation=True)
    for path in sorted(_files(text) & _files(calibration)):
        reporter.warn(f"{path.name} is calibration text too, so the card's scores will be too good.")
    return text


def _files(text: Calibration) -> set[Path]:
    """Not folders or Hub datasets, which may have a split for each use."""
    paths = (user_path(file) for file in text.files if isinstance(file, str | PathLike))
    return {path.resolve() for path in paths if path.is_file()}


def check_repository(name: str | None) -> str | None:
    """OWNER/NAME, which may be given as its page's address."""
    if name is None:
        return None
    address = parse_address(name)
    match = HUB_ID.fullmatch(address.repository if address else name.strip())
    if not match or match["tag"]:
        raise UsageError(f"--repo takes a repository on the Hub, as OWNER/NAME, not {name!r}.")
    return match["repository"]


def can_score(model: Model, reporter: Reporter) -> bool:
    try:
        require_scorable(model, "the model")
    except GgufkitError as error:
        reporter.warn(f"The card will give no KL divergence: {error.message}")
        return False
    return True


class Card:
    """It is made before the work, to say what the card will lack and to refuse what is in its way."""

    def __init__(
        self, plan: QuantizePlan, text: Calibration, scores: bool, manifest: Manifest, reporter: Reporter
    ) -> None:
        self._job, self._text, self._manifest, self._reporter = plan.job, text, manifest, reporter
        self._scores = self._draws = scores
        self._first = first = plan.outputs[0]  # of the models, beside which the card goes
        self._folder, metadata = first.output.path.parent, first.plan.metadata
        # Ollama's settings, and the licence that the card links to.
        for_ollama = hub_files(metadata, reporter) if first.part.purpose == "decoder" else {}
        self._beside = {name: text.encode() for name, text in for_ollama.items()}
        if terms := license_file(text_of(metadata, "general.license.link"), first.part.files):
            self._beside[terms.name] = read_bytes(terms)
        self._missing = {
            name: data
            for name, data in self._beside.items()
            if not (path := self._folder / name).is_file() or read_bytes(path) != data
        }
        for name in (CARD_NAME, *self._missing):
            self._output(name)
        if scores:
            plot = self._output(_PLOT_NAME)
            try:
                check_plot(plot)
            except GgufkitError as error:
                reporter.warn(f"The card will have no plot. {error}")
                self._draws = False

    def write(self, batch: Batch) -> Batch:
        """Gives the batch with its scores, and with the files to upload."""
        files, beside, plot = batch.files, list(self._beside), _PLOT_NAME if self._draws else None
        others = list({other.path: other for file in files for other in file.other_files}.values())
        paths = [shard.path for file in (*files, *others) for shard in file.shards]
        paths += [batch.imatrix] if batch.imatrix else []
        checksums = {path.name: self._manifest.checksums[path] for path in paths}
        batch = replace(batch, evaluation=self._evaluate(files) if self._scores else None)
        measurement = measurement_of(batch.evaluation, plot) if batch.evaluation else None
        projector = next((read_model(other.path) for other in others if other.purpose == "projector"), None)
        models = {file.path.name: read_model(file.path) for file in files}
        rows = [*model_rows(batch, models, projector), *map(row_of, others)]
        text = model_card(models, rows, checksums, measurement, beside, projector, batch.repo)
        for name, data in {**self._missing, CARD_NAME: text.encode()}.items():
            write_whole(self._output(name), data)
        paths += [self._folder / name for name in (plot, *beside, CARD_NAME) if name]
        return replace(batch, uploads=tuple(paths))

    def _output(self, name: str) -> Output:
        """A card or plot that nobody has changed may be replaced, whatever it shows."""
        model, path = self._first.output, self._folder / name
        output = self._manifest.track(replace(model, path=path, overwrite=path.exists()), lambda: "card")
        output.check()
        if path.exists() and not model.overwrite and (mismatch := self._manifest.mismatch(path)):
            hint = "Move it away, or pass --force to replace it."
            raise GgufkitError(f"{path} already exists, and {mismatch}.", hint)
        return output

    def _evaluate(self, files: Sequence[ModelFile]) -> Evaluation:
        job, paths = self._job, [file.path for file in files]
        compute = replace(job.compute, work_dir=job.compute.work_dir or disk_folder(self._folder))
        reference = replace(job.source, model_name=None)
        evaluation = evaluate(paths, reference, self._text, compute, None, self._reporter)
        if not self._draws:
            return evaluation
        # The title names the model as its files do: its folder may be a temporary one.
        name = text_of(self._first.plan.metadata, "general.name") or evaluation.reference
        plot_evaluation(replace(evaluation, reference=name), self._output(_PLOT_NAME))
        return replace(evaluation, plot=self._folder / _PLOT_NAME)
