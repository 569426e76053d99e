"""An adapter as one lazy model. Of its base, only the config is needed."""

import re

from ggufkit.convert.general import adapter_metadata
from ggufkit.convert.lora.base import Base, describe_base
from ggufkit.convert.lora.pairs import factor_pair
from ggufkit.convert.lora.refusals import check_pooling, check_tokenizer, refusal, require_only_factors
from ggufkit.convert.lora.tracing import Layout, find_tracer
from ggufkit.convert.naming import default_name
from ggufkit.convert.options import ConvertOptions
from ggufkit.convert.tensors import is_in_tower
from ggufkit.engine.network import Role
from ggufkit.families.lora import IGNORED, TIED, lora_obstacles
from ggufkit.families.spec import Weight
from ggufkit.format.adapter import ALPHA_KEY, TYPE_KEY
from ggufkit.format.metadata import Metadata, f32, string, u32
from ggufkit.format.model import Model, Tensor
from ggufkit.runtime.errors import GgufkitError, listing
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.checkpoint import Checkpoint
from ggufkit.sources.lora.adapter import Adapter
from ggufkit.sources.lora.base_weights import OTHER_BASE, short_name
from ggufkit.sources.lora.factors import Update, read_updates


def open_adapter(checkpoint: Checkpoint, options: ConvertOptions, reporter: Reporter) -> Model:
    adapter, base = checkpoint.adapter, describe_base(checkpoint, options, reporter)
    assert adapter
    require_only_factors(adapter, base.vocab_size, reporter)
    check_tokenizer(checkpoint, adapter, reporter)
    check_pooling(checkpoint, adapter, reporter)
    hparams = base.hparams
    updates = read_updates(adapter, base.config, hparams.hidden_size, hparams.experts)
    alpha = f32(adapter.config.plain_alpha or 1.0)  # to llama.cpp, 0 means that nothing is scaled
    tensors = _map_updates(adapter, updates, base, alpha.data, reporter)

    metadata = Metadata({"general.architecture": string(base.family.architecture)})
    metadata |= adapter_metadata(checkpoint, options.name or default_name(checkpoint), reporter)
    metadata |= {TYPE_KEY: string("lora"), ALPHA_KEY: alpha}
    # llama.cpp accepts a base with more layers in silence. With this key, `gguf verify` does not.
    metadata[hparams.key("block_count")] = u32(hparams.layers)
    return Model(metadata, tensors, checkpoint.files)


def _map_updates(
    adapter: Adapter, updates: dict[str, Update], base: Base, alpha: float, reporter: Reporter
) -> dict[str, Tensor]:
    obstacles, layouts = lora_obstacles(base.family, base.hparams, base.is_tied), dict[Weight, Layout]()
    tensors, unplaced = dict[str, Tensor](), dict(updates)
    for name, weight, layer in base.family.table(base.hparams):
        if weight.source is None or weight.role in (Role.NORM, Role.BIAS, Role.PARAMETER):
            continue
        if not (tracer := find_tracer(updates, weight, layer)):
            continue
        sources = tracer.sources()
        changed = [source for source in sources if source.terms]
        if name in obstacles:
            if trained := [source.name for source in changed if not source.is_zero]:
                raise refusal(adapter, f"it changes {listing(trained)}, but {obstacles[name]}")
            continue
        if len(changed) == len(sources) and not tracer.fits():
            raise _misfit(adapter, changed[0], name, weight.shape_for(layer))
        if not (layout := tracer.layout(layouts.get(weight))):
            raise refusal(adapter, f"it changes {changed[0].name}, whose conversion no factors can follow")
        layouts[weight] = layout
        tensors |= {tensor.name: tensor for tensor in factor_pair(name, sources, layout, alpha)}
        for source in changed:
            unplaced.pop(short_name(source.name), None)
    _account_for(adapter, unplaced, base, reporter)
    if not tensors:
        raise GgufkitError(f"{adapter.repository} changes nothing that llama.cpp runs in the text model.")
    return tensors


def _misfit(adapter: Adapter, update: Update, name: str, shape: tuple[int, ...]) -> GgufkitError:
    return adapter.error(
        f"has factors for a {update.name} of {update.outputs:,} × {update.inputs:,}, "
        f"and the base's config gives {name} the shape {list(shape[::-1])}",
        OTHER_BASE,
    )


def _account_for(adapter: Adapter, unplaced: dict[str, Update], base: Base, reporter: Reporter) -> None:
    """An update that no tensor of the file holds must be one that changes no output."""
    trained = {key: update.name for key, update in unplaced.items() if not update.is_zero}
    if towers := list(filter(is_in_tower, trained.values())):
        problem = f"it changes a vision or audio tower ({listing(towers, 2)}), which llama.cpp cannot adapt"
        raise refusal(adapter, problem)
    if scoring := [trained[key] for key in map(short_name, base.classifier) if key in trained]:
        raise refusal(adapter, f"it changes {scoring[0]}, but {IGNORED}")
    unused = base.family.left_out
    unknown = [name for key, name in trained.items() if not any(re.search(p, key) for p in unused)]
    if base.is_tied and (heads := [name for name in unknown if name.endswith("lm_head.weight")]):
        raise refusal(adapter, f"it changes {heads[0]}, but {TIED}")
    if unknown:
        raise adapter.error(f"changes {listing(unknown, 3)}, which its base does not have", OTHER_BASE)
    if unplaced:
        names = listing([update.name for update in unplaced.values()], 2)
        reporter.note(f"Left out, since they are zero or unused: the factors of {names}.")
