"""Applying every tensor of an adapter to its base. One that has no place is an error."""

from dataclasses import replace

from ggufkit.format.model import Floats, Tensor
from ggufkit.format.views import cast
from ggufkit.runtime.errors import listing
from ggufkit.sources.config import Config
from ggufkit.sources.lora import updates
from ggufkit.sources.lora.adapter import Adapter, Roles
from ggufkit.sources.lora.base_weights import OTHER_BASE, BaseWeights, short_name
from ggufkit.sources.lora.other_layouts import base_modules, is_fused, merge_experts
from ggufkit.sources.lora.tying import EMBEDDINGS, HEAD, untied_head
from ggufkit.sources.weights.experts import in_transformers_layout
from ggufkit.sources.weights.mlx import from_mlx

_CONV1D_MODELS = ("gpt2", "openai-gpt")  # their layers store [input, output]
_VOCABULARY_WEIGHTS = tuple(f"{module}.weight" for module in (*EMBEDDINGS, HEAD))
_RESIZABLE = (*_VOCABULARY_WEIGHTS, f"{HEAD}.bias", "embed_tokens_per_layer.weight")
_SAVE_ROWS = "If tokens were added, save the adapter with save_embedding_layers=True. " + OTHER_BASE


def merge_adapter(adapter: Adapter, tensors: dict[str, Tensor], config: Config) -> dict[str, Tensor]:
    base = BaseWeights(adapter, tensors, config)
    with untied_head(base) as weights:
        replacements = weights.saved
        if adapter.is_mlx:
            replacements = in_transformers_layout(from_mlx(replacements, config), config)
            replacements = _with_own_experts(base, replacements)
        if unknown := [name for name in replacements if not base.find(name)]:
            raise adapter.error(f"has tensors that its base has no place for: {listing(unknown)}", OTHER_BASE)
        for name, saved in replacements.items():
            _replace(base, name, saved)
        for module, roles in weights.modules.items():
            if is_fused(module):
                merge_experts(base, module, roles)
                continue
            if "token_rows" in roles:
                _merge_token_rows(base, module, roles["token_rows"])
            if roles.keys() - {"token_rows"}:
                trained_as = weights.trained_as.get(module, module)
                for part, own_roles in base_modules(base, module, roles):
                    _merge_low_rank(base, part, own_roles, trained_as)
    base.fuse_gpt_oss()
    if any(name.endswith("_proj_blocks") and name not in base.tensors for name in tensors):
        adapter.repository.reporter.note(
            "The adapter changes experts that its base stores in MXFP4. They become BF16, which is about "
            "four times as large, until they are quantized."
        )
    return base.tensors


def _with_own_experts(base: BaseWeights, saved: dict[str, Tensor]) -> dict[str, Tensor]:
    """A full fine-tune's experts replace the base's, whatever their layout. Returns its other tensors."""

    def block(name: str) -> str:
        return short_name(name).rpartition(".experts.")[0]

    blocks = ({block(name) for name in saved} & {block(name) for name in base.tensors}) - {""}
    for name in [name for name in base.tensors if block(name) in blocks]:
        del base.tensors[name]
    for name, tensor in saved.items():
        if block(name) in blocks:
            base.add(replace(tensor, name=name))
    return {name: tensor for name, tensor in saved.items() if block(name) not in blocks}


def saved_vocab_size(adapter: Adapter, configured: int | None) -> int | None:
    """The rows that the merged embedding will have, where the base's has `configured`."""
    size = configured
    for name, saved in adapter.weights.saved.items():
        if short_name(name) in _VOCABULARY_WEIGHTS:
            size = saved.row_count
    for module, roles in adapter.weights.modules.items():
        if size and "token_rows" in roles and short_name(module) in EMBEDDINGS:
            size = max(size, *(index + 1 for index in adapter.config.token_indices(module)))
    return size


def _replace(base: BaseWeights, name: str, saved: Tensor) -> None:
    weight = base.get(name)
    resized = short_name(name) in _RESIZABLE and saved.shape[:-1] == weight.shape[:-1]
    if saved.shape != weight.shape and not resized:
        raise base.shape_error(weight, saved)
    # PEFT loads a saved tensor into the base's, so it takes the base's type.
    base.add(replace(cast(saved, weight.type), name=weight.name))


def _merge_token_rows(base: BaseWeights, module: str, trained: Tensor) -> None:
    weight = base.get(f"{module}.weight")
    modules = base.adapter.weights.modules  # a tied head has the embedding's rows, and so its indices
    owner = next(name for name, roles in modules.items() if roles.get("token_rows") is trained)
    indices = base.adapter.config.token_indices(owner)
    if trained.shape != (weight.row_length, len(indices)):
        hint = f"trainable_token_indices lists {len(indices):,} tokens."
        raise base.shape_error(weight, trained, hint=hint)
    added = {index for index in indices if index >= weight.row_count}
    if added and max(added) + 1 - weight.row_count != len(added):
        raise base.adapter.error(
            f"trains the token {max(added):,}, but neither it nor the base's {weight.name} "
            f"({weight.row_count:,} rows) has all the rows before that",
            _SAVE_ROWS,
        )
    base.add(updates.with_token_rows(weight, indices, trained))


def _merge_low_rank(base: BaseWeights, module: str, roles: Roles, trained_as: str) -> None:
    config, weight = base.adapter.config, base.get(f"{module}.weight")
    is_embedding = "embedding_A" in roles
    a, b = (roles["embedding_A"], roles["embedding_B"]) if is_embedding else (roles["A"], roles["B"])
    kernel_shape = weight.shape if len(weight.shape) > 2 and len(a.shape) == len(weight.shape) else None
    if kernel_shape:  # a convolution: A has its kernel, and B mixes A's channels
        if a.shape[:-1] != kernel_shape[:-1]:
            raise base.shape_error(weight, a, b)
        weight, a, b = (updates.flattened(tensor) for tensor in (weight, a, b))
    name = config.target_name(trained_as)
    is_parameter = name != trained_as
    base.check_rank(module, a, b, config.rank(name))

    has_conv1d = base.config.text("model_type", "") in _CONV1D_MODELS
    transposed = is_embedding or (has_conv1d and short_name(module) not in (HEAD, "embed_tokens", "wpe"))
    if weight.shape != ((b.row_count, a.row_length) if transposed else (a.row_length, b.row_count)):
        hint = _SAVE_ROWS if short_name(weight.name) in _RESIZABLE else OTHER_BASE
        raise base.shape_error(weight, a, b, hint=hint)

    def factors(matrix: int) -> tuple[Floats, Floats]:
        return (base.factor(a).T, base.factor(b).T) if transposed else (base.factor(b), base.factor(a))

    update = updates.LowRank(factors, config.scaling(name), rounded_first=is_embedding or is_parameter)
    if magnitude := roles.get("magnitude"):
        if magnitude.weight_count != b.row_count:
            raise base.shape_error(weight, magnitude)
        merged = updates.with_magnitudes(weight, update, magnitude, by_column=transposed)
    else:
        merged = updates.with_low_rank(weight, update)
    base.add(updates.unflattened(merged, kernel_shape) if kernel_shape else merged)
    if added := roles.get("B_bias"):
        bias = base.get(f"{module}.bias")
        if added.shape != bias.shape:
            raise base.shape_error(bias, added)
        base.add(updates.with_added_bias(bias, added, update.scale))
