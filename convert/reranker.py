"""Checkpoints that score a query with a document: cross-encoders, and language models that say yes or no."""

from dataclasses import dataclass, replace

import numpy as np
from gguf import PoolingType

from ggufkit.convert.embedding import without_head
from ggufkit.convert.rerank_prompt import QWEN3_INSTRUCTION, QWEN3_PROMPT, Evidence, gather_evidence
from ggufkit.engine.hparams import Hparams
from ggufkit.families.layers.classifier import LABELS, SCORE
from ggufkit.families.spec import Assembly, Family, Stored
from ggufkit.format.metadata import Value, strings, u32
from ggufkit.format.model import Tensor, array_tensor
from ggufkit.runtime.errors import GgufkitError, listing
from ggufkit.runtime.progress import Reporter
from ggufkit.runtime.units import plural
from ggufkit.sources.checkpoint import Checkpoint
from ggufkit.sources.config import Config
from ggufkit.sources.pooling import MODULES, POOLING_FILES, has_module
from ggufkit.sources.reranker import (
    SETTINGS,
    Scoring,
    default_prompt,
    is_classifier,
    label_scoring,
    report_activation,
    require_plain_modules,
    stated_tokens,
)
from ggufkit.vocab.export.pairs import PairPrompt
from ggufkit.vocab.llama_cpp.pairs import RERANK_TEMPLATE_KEY
from ggufkit.vocab.options import TOKENIZER_FILES
from ggufkit.vocab.readers.detect import read_source

_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


@dataclass(frozen=True)
class Reranker:
    """With `softmax`, llama.cpp gives the first output's probability, so one logit needs a second of zero."""

    scoring: Scoring
    prompt: PairPrompt
    softmax: bool

    @property
    def keys(self) -> dict[str, Value]:
        labels = self.scoring.labels
        if len(labels) == 1 and self.softmax:
            labels = ("yes", "no")
        elif len(labels) == 2 and not self.softmax:
            labels = labels[:1]
        return {"pooling_type": u32(PoolingType.RANK), LABELS: strings(labels)}

    def with_classifier(self, family: Family, config: Config) -> Family:
        family = without_head(family)
        weights = dict(family.weights)
        for name, source in family.classifier.items():
            assembly = (
                self._outputs(source, name == SCORE, config) if name.startswith("cls.output.") else source
            )
            weights[name] = replace(weights[name], source=assembly, optional=False)
        return replace(family, weights=weights)

    def _outputs(self, source: str, is_matrix: bool, config: Config) -> Assembly:
        scoring = self.scoring

        def assemble(stored: Stored, hparams: Hparams) -> Tensor:
            tied = _HEAD not in stored and config.flag("tie_word_embeddings", False)
            tensor = stored.take((_EMBEDDING if tied else _HEAD) if scoring.of_tokens else source)
            count = tensor.row_count if is_matrix else tensor.weight_count
            if not scoring.of_tokens and count != len(scoring.labels):
                raise GgufkitError(
                    f"{tensor.name} has {count:,} outputs, and {config.path} gives "
                    f"{plural(len(scoring.labels), 'label')}."
                )
            if beyond := [str(index) for index in scoring.indexes if not 0 <= index < count]:
                raise GgufkitError(f"The score needs the token {listing(beyond)}, which {tensor.name} lacks.")
            rows = np.array(
                [
                    tensor.values(n, n + 1)[0] if is_matrix else tensor.values().flat[n]
                    for n in scoring.indexes
                ]
            )
            if len(rows) == 1 and self.softmax:
                rows = np.concatenate([rows, np.zeros_like(rows)])
            elif len(rows) == 2 and not self.softmax:
                rows = rows[:1] - rows[1:]
            return array_tensor(tensor.name, rows)

        return assemble


def find_reranker(
    checkpoint: Checkpoint, family: Family, config: Config, reporter: Reporter
) -> Reranker | None:
    """None for any other model. The caller has found no pooling."""
    if checkpoint.repository.has(MODULES) or checkpoint.base.has(MODULES):
        checkpoint.fetch(POOLING_FILES)
    folder, classifies = checkpoint.folder_with(MODULES), is_classifier(checkpoint.config)
    if not family.classifier:
        if has_module(folder, "LogitScore"):
            reporter.warn(
                f"{MODULES} makes a reranker of the model, and llama.cpp cannot rerank with "
                f"{family.architecture}. It is converted as a model that generates."
            )
        return None
    if family.only_embeds and not classifies:
        return None
    path = checkpoint.folder_with(SETTINGS) / SETTINGS
    settings = Config.read(path) if path.is_file() else Config(path, {})
    if family.only_embeds:
        found = Reranker(label_scoring(config), PairPrompt(prefix=default_prompt(settings)), softmax=False)
    else:
        evidence = gather_evidence(checkpoint, settings)
        if not (scoring := _decoder_scoring(checkpoint, config, evidence, reporter)):
            return None
        found = Reranker(scoring, _decoder_prompt(scoring, evidence, settings, reporter), softmax=True)
    require_plain_modules(folder)
    _report(found, config, settings, reporter)
    return found


def _decoder_scoring(
    checkpoint: Checkpoint, config: Config, evidence: Evidence, reporter: Reporter
) -> Scoring | None:
    if stated := stated_tokens(checkpoint.folder_with(MODULES)):
        return stated
    # vLLM's field keeps a language model's weights under a classifier's name. It lists "no" first.
    words = config.texts("classifier_from_token")[::-1]
    if is_classifier(checkpoint.config) and not words:
        return label_scoring(config)
    if not (words or evidence.of_qwen3_reranker):
        if evidence.ranks:
            reporter.warn(
                "The model card says that the model ranks texts, but no file gives its prompt and its tokens "
                "for yes and no. It is converted as a model that generates. For a reranker, save it with "
                "sentence-transformers' CrossEncoder."
            )
        return None
    with checkpoint.tokenizer_folder(TOKENIZER_FILES) as folder:
        source = read_source(folder)
    labels = tuple(words or ("yes", "no"))
    if missing := [repr(word) for word in labels if word not in source.ids]:
        raise GgufkitError(f"The model is a reranker, and {source.path} has no token {listing(missing)}.")
    if not words:
        reporter.note(f"The model is converted as a reranker, because {evidence.of_qwen3_reranker}.")
    return Scoring(labels, tuple(source.ids[word] for word in labels), of_tokens=True)


def _decoder_prompt(scoring: Scoring, evidence: Evidence, settings: Config, reporter: Reporter) -> PairPrompt:
    if evidence.template:
        return PairPrompt(evidence.template)
    if evidence.is_cross_encoder and not (evidence.of_qwen3_reranker or scoring.of_tokens):
        return PairPrompt(prefix=default_prompt(settings))
    if not evidence.of_qwen3_reranker:
        reporter.warn(
            "No file says how the model reads a query and a document, so it gets Qwen3-Reranker's prompt. "
            f"`gguf edit --set {RERANK_TEMPLATE_KEY}=TEXT` gives it another, with {{query}} and {{document}}."
        )
    instruction = default_prompt(settings) or QWEN3_INSTRUCTION
    return PairPrompt(QWEN3_PROMPT.replace("{instruction}", instruction))


def _report(found: Reranker, config: Config, settings: Config, reporter: Reporter) -> None:
    labels = [repr(label) for label in found.scoring.labels]
    if len(labels) > 2:
        reporter.warn(
            f"The model has {len(labels):,} labels, and llama-server's score is that of the first, "
            f"{labels[0]}. `llama-embedding --pooling rank --embd-normalize -1` prints them all."
        )
    elif len(labels) == 2 and not found.scoring.of_tokens:
        kind = "probability" if found.softmax else "log-odds"
        reporter.note(
            f"The model has two labels, and its score is the {kind} of {labels[0]} against {labels[1]}."
        )
    elif settings.fields or not found.scoring.of_tokens:
        report_activation(config, settings, "Sigmoid" if found.softmax else "Identity", reporter)
