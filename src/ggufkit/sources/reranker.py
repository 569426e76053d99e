"""Whether a checkpoint is a reranker, and how its logits give one score."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.config import Config
from ggufkit.sources.pooling import module_config, read_modules

SETTINGS = "config_sentence_transformers.json"
_YES = re.compile(r"yes|true|1|pos(itive)?|relevant|related|match|entail(ment|ed)?", re.I)
_NO = re.compile(r"no|false|0|neg(ative)?|irrelevant|unrelated|(no[nt]?)[-_ ].*", re.I)
_MOST_LABELS = 1 << 16


@dataclass(frozen=True)
class Scoring:
    """Which of the source's logits count: a classifier's labels, or else a language model's tokens.

    With one or two, the score is the first's logit, less the second's. More are kept as they are.
    """

    labels: tuple[str, ...]
    indexes: tuple[int, ...]
    of_tokens: bool = False

    def scores(self, logits: np.ndarray) -> np.ndarray:
        """Along the first axis, so that this also turns a head's rows into those of the scores."""
        chosen = logits[list(self.indexes)]
        return np.asarray(chosen[:1] - chosen[1:] if len(chosen) == 2 else chosen)


def is_classifier(config: Config) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.texts("architectures"))


def label_scoring(config: Config) -> Scoring:
    """Of two labels, the second means relevant unless their names say otherwise."""
    names = config.section("id2label")
    if (count := len(names.fields) or config.count("num_labels", 2)) > _MOST_LABELS:
        raise GgufkitError(f"{config.path} claims {count:,} labels, which no reranker has.")
    labels = tuple(str(names.fields.get(str(index), f"LABEL_{index}")) for index in range(count))
    if count == 2 and not (_YES.fullmatch(labels[0]) or _NO.fullmatch(labels[1])):
        return Scoring(labels[::-1], (1, 0))
    return Scoring(labels, tuple(range(count)))


def stated_tokens(folder: Path) -> Scoring | None:
    """Those of sentence-transformers' LogitScore module, which makes a reranker of a language model."""
    for kind, module in read_modules(folder):
        if kind == "LogitScore":
            config = module_config(folder, module)
            fields = ["true_token_id", *["false_token_id"] * ("false_token_id" in config)]
            ids = tuple(int(config.real(field)) for field in fields)
            return Scoring(("yes", "no")[: len(ids)], ids, of_tokens=True)
    return None


def require_plain_modules(folder: Path) -> None:
    for kind, module in read_modules(folder):
        if kind not in ("Transformer", "LogitScore"):
            raise GgufkitError(
                f"{module.path} has a {kind} module, which GGUF cannot state for a reranker.",
                "llama.cpp would give other scores, so nothing was written.",
            )


def default_prompt(settings: Config) -> str:
    """What sentence-transformers gives a model with every pair, unless it is told otherwise."""
    return settings.section("prompts").text(settings.text("default_prompt_name", ""), "")


def report_activation(config: Config, settings: Config, served: str, reporter: Reporter) -> None:
    """`served` is the function that llama.cpp applies to the logit."""
    stated = (
        settings.text("activation_fn", "")
        or config.section("sentence_transformers").text("activation_fn", "")
        or config.text("sbert_ce_default_activation_function", "")
    )
    name = stated.rpartition(".")[2] or "Sigmoid"
    if name == served:
        return
    gives = "the logit" if served == "Identity" else "the sigmoid of the logit"
    difference = f"llama-server's score is {gives}. sentence-transformers' CrossEncoder applies {name!r}"
    if name in ("Identity", "Sigmoid", "Tanh", "LogSigmoid", "Softplus"):
        reporter.note(f"{difference}, which gives other numbers in the same order.")
    else:
        reporter.warn(f"{difference}, which GGUF cannot state: apply it to the logit yourself.")
