"""Modules that an adapter fuses, stacks or splits, as updates of the matrices that its base has."""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ggufkit.format.model import Floats, Tensor
from ggufkit.format.views import computed_tensor
from ggufkit.sources.config import Config
from ggufkit.sources.lora.adapter import Roles
from ggufkit.sources.lora.base_weights import OTHER_BASE, BaseWeights
from ggufkit.sources.lora.updates import LowRank, with_low_rank
from ggufkit.sources.weights.dtypes import described
from ggufkit.sources.weights.experts import LISTED, SEPARATE, STACKED, expert_name, split_gate_up

# Tinker trains the three parts of Qwen3.5's in_proj_qkv separately.
QKV_PART = re.compile(r"(?P<start>.+\.in_proj_)(?P<part>[qkv])")
_WRAPPED = ".base_layer"
# PEFT took every fused parameter as input first before this version, and had the two kinds reversed in it.
_REVERSED_VERSION = (0, 19, 0)


def has_other_layout(module: str) -> bool:
    return any(form.fullmatch(module) for form in (STACKED, LISTED, QKV_PART))


def base_modules(base: BaseWeights, module: str, roles: Roles) -> list[tuple[str, Roles]]:
    """The base's modules that an adapter's module updates, each with its own factors."""
    if roles.keys() >= {"A", "B"} and not base.find(f"{module}.weight"):
        if form := STACKED.fullmatch(module) or LISTED.fullmatch(module) or SEPARATE.fullmatch(module):
            return list(_experts(base, form, roles))
        if (part := QKV_PART.fullmatch(module)) and roles.keys() == {"A", "B"}:
            qkv = f"{part['start']}qkv"
            return [(qkv, roles | {"B": _padded(base, base.get(f"{qkv}.weight"), roles["B"], part["part"])})]
    return [(module, roles)]


def _experts(base: BaseWeights, form: re.Match[str], roles: Roles) -> Iterator[tuple[str, Roles]]:
    block, projection = form["block"], form["projection"]
    base.unfuse_experts(block, projection)
    if form.re is STACKED:  # a factor has a matrix for each expert, or one that they all share
        count = base.expert_count(block, projection)
        if not count or any(len(t.shape) != 3 or t.matrix_count not in (1, count) for t in roles.values()):
            shapes = described(*roles.values())
            raise base.adapter.error(f"has {shapes}, and its base has {count:,} experts there", OTHER_BASE)
        for expert in range(count):
            own = {role: tensor.part(expert % tensor.matrix_count) for role, tensor in roles.items()}
            yield expert_name(block, expert, projection), own
    else:  # the parts of a fused projection share lora_A
        outputs = {role: split_gate_up(projection, tensor) for role, tensor in roles.items() if role != "A"}
        for part in outputs["B"]:
            own = {role: parts[part] for role, parts in outputs.items()}
            yield expert_name(block, form["expert"], part), roles | own


def qkv_rows(config: Config, part: str) -> tuple[int, int]:
    """The first and the last row of a part of in_proj_qkv. Queries and keys have equally many."""
    text = config.section("text_config") if "text_config" in config else config
    keys = text.count("linear_num_key_heads") * text.count("linear_key_head_dim")
    values = text.count("linear_num_value_heads") * text.count("linear_value_head_dim")
    return {"q": (0, keys), "k": (keys, 2 * keys), "v": (2 * keys, 2 * keys + values)}[part]


def _padded(base: BaseWeights, weight: Tensor, b: Tensor, part: str) -> Tensor:
    """lora_B with zeros for the other two parts' rows."""
    first, last = qkv_rows(base.config, part)
    if len(b.shape) != 2 or b.row_count != last - first or last > weight.row_count:
        raise base.shape_error(weight, b)

    def rows(start: int, stop: int) -> Floats:
        return np.pad(b.values(), ((first, weight.row_count - last), (0, 0)))[start:stop]

    return computed_tensor(replace(b, shape=(b.row_length, weight.row_count)), rows)


def is_fused(module: str) -> bool:
    return module.replace(_WRAPPED, "").endswith(".experts")


def merge_experts(base: BaseWeights, wrapper: str, roles: Roles) -> None:
    name, a, b = wrapped_parameter(base, wrapper, roles), roles["A"], roles["B"]
    block, _, parameter = name.rpartition(".experts.")
    if base.find(f"{name}_blocks"):  # MXFP4 cannot hold an update
        base.unfuse_experts(block, parameter)
        base.fuse_gpt_oss()
    separate = range(0 if base.find(name) else base.expert_count(block, base.fused[parameter][0]))
    experts = [
        [base.get(f"{expert_name(block, n, p)}.weight") for p in base.fused[parameter]] for n in separate
    ]
    first = experts[0][0] if experts else base.get(name)
    expert_count = len(experts) or first.matrix_count
    height = sum(part.row_count for part in experts[0]) if experts else first.row_count // expert_count
    rank, scale = base.adapter.config.rank(name), base.adapter.config.scaling(name)
    base.check_rank(name, a, b, rank * expert_count)
    if sorted((b.row_count, a.row_length)) != sorted((height, first.row_length)):
        raise base.shape_error(first, a, b)
    if_square = is_input_first(base) != bool(experts and base.has_transposed_experts)
    transposed = if_square if height == first.row_length else b.row_count != height

    def update(weight: Tensor, first_expert: int = 0, first_row: int = 0) -> None:
        def factors(matrix: int) -> tuple[Floats, Floats]:
            left, right = expert_factors(base, roles, first_expert + matrix, expert_count, transposed)
            return left[first_row:], right

        if weight.shape != first.shape:
            raise base.shape_error(weight, a, b)
        base.add(with_low_rank(weight, LowRank(factors, scale, rounded_first=True)))

    if not experts:
        update(first)
    for expert, parts in enumerate(experts):
        for index, part in enumerate(parts):
            update(part, expert, index * part.row_count)


def expert_factors(
    base: BaseWeights, roles: Roles, expert: int, count: int, transposed: bool
) -> tuple[Floats, Floats]:
    """An expert's rows of A are adjacent, and its columns of B are interleaved with the others'."""
    rank = roles["A"].row_count // count
    rows = base.factor(roles["A"])[expert * rank : (expert + 1) * rank]
    columns = base.factor(roles["B"])[:, expert::count]
    return (rows.T, columns.T) if transposed else (columns, rows)


def wrapped_parameter(base: BaseWeights, wrapper: str, roles: Roles) -> str:
    """The tensors do not name their parameter. PEFT wraps them in order, so the last is outermost."""
    adapter, module, depth = base.adapter, wrapper.replace(_WRAPPED, ""), wrapper.count(_WRAPPED)
    targeted = [name for name in base.fused if adapter.config.targets_parameter(f"{module}.{name}")]
    wrappers = sum(name.replace(_WRAPPED, "") == module for name in adapter.weights.modules)
    if len(targeted) != wrappers or depth >= wrappers or roles.keys() != {"A", "B"}:
        raise adapter.error(f"has tensors for {module} that target_parameters does not account for")
    return f"{module}.{targeted[-1 - depth]}"


def is_input_first(base: BaseWeights) -> bool:
    """How PEFT read a square matrix, whose shape does not tell."""
    version = base.adapter.config.peft_version
    return version < _REVERSED_VERSION or base.is_gpt_oss != (version == _REVERSED_VERSION)
