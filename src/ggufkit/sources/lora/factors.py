"""An adapter as the low-rank factors of its base's matrices, found without the base's weights.

Whatever the trainer saved, experts come out as transformers holds them: in two fused parameters.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

from ggufkit.format.model import Floats, Tensor
from ggufkit.sources.config import Config
from ggufkit.sources.lora.adapter import Adapter, Roles
from ggufkit.sources.lora.base_weights import OTHER_BASE, BaseWeights, short_name
from ggufkit.sources.lora.other_layouts import (
    QKV_PART,
    expert_factors,
    is_fused,
    is_input_first,
    qkv_rows,
    wrapped_parameter,
)
from ggufkit.sources.weights.dtypes import described
from ggufkit.sources.weights.experts import LISTED, PROJECTIONS, SEPARATE, STACKED, fused_name, split_gate_up


@dataclass(frozen=True)
class Term:
    """`scale * B @ A` is added to the rows `outputs` of a matrix. `factors` gives B and A.

    Terms with the same `a` and matrix share that factor. It names the stored tensor that holds it.
    """

    factors: Callable[[], tuple[Floats, Floats]]
    scale: float
    outputs: range
    rank: int
    a: Tensor


@dataclass(frozen=True)
class Update:
    """All that is added to one tensor of the base. An embedding's outputs are its tokens."""

    name: str
    inputs: int
    outputs: int
    stack: tuple[int, ...] = ()  # the count of experts, if it holds them
    terms: dict[int, list[Term]] = field(default_factory=dict)  # for each expert, or under 0

    @property
    def is_zero(self) -> bool:
        """One factor starts as zeros, and stays so in a module that training never reached."""
        terms = (term for terms in self.terms.values() for term in terms)
        return not any(term.scale and all(factor.any() for factor in term.factors()) for term in terms)


def read_updates(adapter: Adapter, config: Config, hidden_size: int, experts: int) -> dict[str, Update]:
    """By the short name of the base's tensor. The adapter must have nothing but factors."""
    base, updates = BaseWeights(adapter, {}, config), dict[str, Update]()
    for module, roles in adapter.weights.modules.items():
        if is_fused(module):
            found = _fused_experts(base, module, roles, hidden_size, experts)
        elif form := STACKED.fullmatch(module) or LISTED.fullmatch(module) or SEPARATE.fullmatch(module):
            found = _single_experts(base, form, roles, experts)
        else:
            found = _matrix(base, module, roles)
        for whole, matrix, term in found:
            update = updates.setdefault(short_name(whole.name), whole)
            if (update.inputs, update.outputs) != (whole.inputs, whole.outputs):
                raise adapter.error(f"has factors of several sizes for {whole.name}", OTHER_BASE)
            update.terms.setdefault(matrix, []).append(term)
    return updates


_Found = Iterator[tuple[Update, int, Term]]


def _term(
    base: BaseWeights, module: str, a: Tensor, b: Tensor, outputs: range, flipped: bool = False
) -> Term:
    config = base.adapter.config
    name = config.target_name(base.adapter.weights.trained_as.get(module, module))
    base.check_rank(module, a, b, config.rank(name))

    def factors() -> tuple[Floats, Floats]:
        return (base.factor(a).T, base.factor(b).T) if flipped else (base.factor(b), base.factor(a))

    return Term(factors, config.scaling(name), outputs, config.rank(name), a)


def _matrix(base: BaseWeights, module: str, roles: Roles) -> _Found:
    if "embedding_A" in roles:
        a, b = roles["embedding_A"], roles["embedding_B"]
        term = _term(base, module, a, b, range(a.row_length), flipped=True)
        yield Update(f"{module}.weight", b.row_count, a.row_length), 0, term
        return
    a, b = roles["A"], roles["B"]
    name, height, outputs = module, b.row_count, range(b.row_count)
    if part := QKV_PART.fullmatch(module):
        name, height = f"{part['start']}qkv", qkv_rows(base.config, "v")[1]
        if len(outputs := range(*qkv_rows(base.config, part["part"]))) != b.row_count:
            problem = f"has {described(b)}, and its base has {len(outputs):,} outputs there"
            raise base.adapter.error(problem, OTHER_BASE)
    yield Update(f"{name}.weight", a.row_length, height), 0, _term(base, module, a, b, outputs)


def _single_experts(base: BaseWeights, form: re.Match[str], roles: Roles, count: int) -> _Found:
    """A module for one expert, or a stack whose factors have a matrix for each expert or one for all."""
    if roles.keys() != {"A", "B"}:
        raise base.adapter.error(f"has an embedding's factors for {form.string}", "Save the adapter again.")
    if form.re is STACKED:
        fits = count and all(len(t.shape) == 3 and t.matrix_count in (1, count) for t in roles.values())
    else:
        fits = int(form["expert"]) < count
    if not fits:
        shapes = described(*roles.values())
        raise base.adapter.error(f"has {shapes}, and its base has {count:,} experts there", OTHER_BASE)
    projection = PROJECTIONS.get(form["projection"], form["projection"])
    fused = fused_name(projection, base.fused)
    name = f"{form['block']}.experts.{fused}"
    for expert in range(count) if form.re is STACKED else [int(form["expert"])]:
        a, b = (
            t.part(expert % t.matrix_count) if form.re is STACKED else t for t in (roles["A"], roles["B"])
        )
        for part, own_b in split_gate_up(projection, b).items():
            outputs, height = _rows_of_part(part, fused, own_b.row_count, base.is_gpt_oss)
            term = _term(base, form.string, a, own_b, outputs)
            yield Update(name, a.row_length, height, (count,)), expert, term


def _rows_of_part(part: str, fused: str, size: int, is_interleaved: bool) -> tuple[range, int]:
    """A projection's rows in its fused parameter, and how many that has."""
    if part == fused:
        return range(size), size
    half = int(part == "up_proj")
    return range(half, 2 * size, 2) if is_interleaved else range(half * size, (half + 1) * size), 2 * size


def _fused_experts(base: BaseWeights, wrapper: str, roles: Roles, hidden_size: int, count: int) -> _Found:
    """PEFT's versions differ in which factor is on the side of the outputs. Unless square, sizes tell."""
    name, a, b = wrapped_parameter(base, wrapper, roles), roles["A"], roles["B"]
    rank, scale = base.adapter.config.rank(name), base.adapter.config.scaling(name)
    if not count or a.row_count % count:
        raise base.adapter.error(
            f"has {described(a, b)}, and its base has {count:,} experts there", OTHER_BASE
        )
    base.check_rank(name, a, b, rank * count)
    if a.row_length == b.row_count:
        flipped = is_input_first(base) != base.has_transposed_experts
    else:
        outer = base.config.count("moe_latent_size", hidden_size)
        flipped = (b.row_count if name.endswith(".down_proj") else a.row_length) != outer
    inputs, outputs = (b.row_count, a.row_length) if flipped else (a.row_length, b.row_count)
    for expert in range(count):
        factors = partial(expert_factors, base, roles, expert, count, flipped)
        yield Update(name, inputs, outputs, (count,)), expert, Term(factors, scale, range(outputs), rank, a)
