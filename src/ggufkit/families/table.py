"""What a family writes its table of tensors with: a row for each role, and rows that follow from others."""

from dataclasses import replace
from functools import partial
from itertools import chain

from ggufkit.engine.graph import Condition
from ggufkit.engine.network import Role
from ggufkit.families.spec import Assembly, Weight

Embedding = partial(Weight, Role.EMBEDDING)
Attention = partial(Weight, Role.ATTENTION)
FeedForward = partial(Weight, Role.FEED_FORWARD)
Experts = partial(Weight, Role.EXPERTS)
PerHead = partial(Weight, Role.PER_HEAD)
Router = partial(Weight, Role.ROUTER)
Convolution = partial(Weight, Role.CONVOLUTION)
Head = partial(Weight, Role.HEAD)
Norm = partial(Weight, Role.NORM)
Bias = partial(Weight, Role.BIAS)
Parameter = partial(Weight, Role.PARAMETER)

Table = dict[str, Weight]  # by GGUF name, in the order of the file


def biases(table: Table, optional: bool = False) -> Table:
    """The `.bias` of each `.weight`. It has a value for each output, and takes the same transform."""

    def bias(weight: Weight) -> Weight:
        source, outputs = str(weight.source).replace(".weight", ".bias"), weight.shape.split()[-1]
        return replace(weight, role=Role.BIAS, source=source, shape=outputs, optional=optional)

    return {name.replace(".weight", ".bias"): bias(weight) for name, weight in table.items()}


def with_biases(table: Table) -> Table:
    """Each row, followed by its bias."""
    return dict(chain(*zip(table.items(), biases(table).items(), strict=True)))


def optional(table: Table) -> Table:
    return {name: replace(weight, optional=True) for name, weight in table.items()}


def only(condition: Condition, table: Table, *names: str) -> Table:
    """The table, or its layer weights with those names, under a further condition."""

    def restricted(weight: Weight) -> Weight:
        return replace(weight, when=lambda hparams: condition(hparams) and weight.when(hparams))

    keys = [f"blk.{{n}}.{name}.weight" for name in names] or table
    return {key: restricted(table[key]) for key in keys}


def first_of(*names: str) -> Assembly:
    """For a tensor that checkpoints name in several ways. If it has none of them, the first is reported."""
    return lambda stored, hparams: stored.take(next((name for name in names if name in stored), names[0]))
