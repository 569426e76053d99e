"""What rerankers share: a head that gives a logit for each label."""

from ggufkit.engine.graph import Ops, Tensor
from ggufkit.engine.hparams import Hparams
from ggufkit.families.table import Parameter
from ggufkit.format.metadata import ValueType

LABELS = "classifier.output_labels"
SCORE = "cls.output.weight"
# Only a reranker has these rows. `Family.classifier` then gives their names in the checkpoint.
DENSE = {"cls.weight": Parameter(None, "hidden_size hidden_size", optional=True)}
OUTPUT = {SCORE: Parameter(None, "hidden_size labels", optional=True)}
OUTPUT_BIAS = {"cls.output.bias": Parameter(None, "labels", optional=True)}


class ClassifierHparams(Hparams):
    @property
    def labels(self) -> int:
        key = self.key(LABELS)
        return len(self.model.metadata.array(key, ValueType.STRING)) if key in self.model.metadata else 1


def ranks(m: Ops) -> bool:
    return m.hparams.model.purpose == "reranker" and m.has("cls.output")


def project(m: Ops, name: str, pooled: Tensor) -> Tensor:
    """By a matrix that comes after the pooling. It sees one row for each text, so it is never quantized."""
    product = pooled @ m.tensor(name).reshape(-1, pooled.shape[-1]).T
    return product + m.tensor(name, ".bias") if m.has(name, ".bias") else product


def first_log_odds(logits: Tensor) -> Tensor:
    """For a model whose score in llama.cpp is the first label's probability, which is the sigmoid of this."""
    return logits[..., :1] - logits[..., 1:].logsumexp(-1, keepdim=True) if logits.shape[-1] > 1 else logits
