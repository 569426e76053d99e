"""Qwen3-VL, and Qwen3.5 and 3.6, whose tower is the same without deepstack.

Deepstack merges the patches after some inner layers too. Those features follow each token's embedding,
and the text model adds them after its first layers.
"""

import math
from functools import partial

from ggufkit.engine.graph import Ops, Tensor, step
from ggufkit.families.projectors import layers, qwen_layers
from ggufkit.families.projectors.qwen_layers import BLOCK
from ggufkit.families.projectors.spec import Settings, Tower
from ggufkit.families.qwen_vl import DEEPSTACK_FIELD, deepstack_layers
from ggufkit.families.spec import Description, Stored, Weight
from ggufkit.families.table import Attention, Bias, FeedForward, Norm, Parameter, only, with_biases
from ggufkit.format import model
from ggufkit.format.metadata import ValueType, numbers
from ggufkit.runtime.progress import Reporter

_MERGERS = "visual.deepstack_merger_list"


class Qwen3VisionHparams(qwen_layers.QwenVisionHparams, layers.SiglipHparams):
    @property
    def is_deepstack(self) -> bool:
        return bool(self.count("is_deepstack_layers", 0))

    @property
    def deepstack_layers(self) -> list[int]:
        return [layer for layer in range(self.layers) if self.at(layer).is_deepstack]

    @property
    def vocab_size(self) -> int:
        return self.projection_dim * (1 + len(self.deepstack_layers))


def describe(settings: Settings, reporter: Reporter, has_deepstack: bool = True) -> Description:
    tower = settings.tower
    side = math.isqrt(positions := tower.count("num_position_embeddings"))
    if side**2 != positions:
        raise tower.unsupported(f"{positions} position embeddings, which are not a square")
    chosen = deepstack_layers(tower, settings.text.hparam("block_count")) if has_deepstack else []
    if chosen and chosen != tower.whole_numbers(DEEPSTACK_FIELD, chosen)[: len(chosen)]:
        raise tower.unsupported(f"{DEEPSTACK_FIELD} that are not in order")
    description = qwen_layers.describe(settings, {"image_size": side * tower.count("patch_size")}, reporter)
    reporter.note(
        "llama.cpp 9222 interpolates this tower's position embeddings in another way than transformers, "
        "and no key changes that. Its embeddings of an image will differ somewhat from the source's."
    )
    flags = [layer in chosen for layer in range(tower.count("depth"))]
    return description | {"is_deepstack_layers": numbers(ValueType.BOOL, flags)}


def _from_merger(weight: Weight) -> Weight:
    """The checkpoint numbers the mergers in turn, and GGUF by their layers."""

    def assemble(stored: Stored, hparams: Qwen3VisionHparams) -> model.Tensor:
        return stored.take(f"{_MERGERS}.{hparams.deepstack_layers.index(hparams.layer)}.{weight.source}")

    return Weight(weight.role, assemble, weight.shape)


_TOWER = {
    "v.post_ln.weight": Norm("visual.merger.norm.weight"),
    "v.blk.{n}.ln1.weight": Norm(f"{BLOCK}.norm1.weight"),
    "v.blk.{n}.attn_qkv.weight": Attention(f"{BLOCK}.attn.qkv.weight", "hidden_size 3*hidden_size"),
    "v.blk.{n}.ln2.weight": Norm(f"{BLOCK}.norm2.weight"),
    "v.blk.{n}.ffn_up.weight": FeedForward(f"{BLOCK}.mlp.linear_fc1.weight", "hidden_size intermediate_size"),
    "v.blk.{n}.ffn_down.weight": FeedForward(
        f"{BLOCK}.mlp.linear_fc2.weight", "intermediate_size hidden_size"
    ),
}
_DEEPSTACK = {
    "v.deepstack.{n}.norm.weight": Norm("norm.weight", "merged_size"),
    "v.deepstack.{n}.fc1.weight": FeedForward("linear_fc1.weight", "merged_size merged_size"),
    "v.deepstack.{n}.fc2.weight": FeedForward("linear_fc2.weight", "merged_size projection_dim"),
}
WEIGHTS = {
    **qwen_layers.PATCH_EMBEDDING,
    "v.patch_embd.bias": Bias("visual.patch_embed.proj.bias"),
    "v.position_embd.weight": Parameter("visual.pos_embed.weight", "hidden_size positions"),
    **with_biases(_TOWER),
    **qwen_layers.ATTENTION_OUTPUT,
    **only(
        lambda hparams: hparams.is_deepstack,
        {name: _from_merger(weight) for name, weight in with_biases(_DEEPSTACK).items()},
    ),
    **qwen_layers.merger_weights("linear_fc1", "linear_fc2"),
}


@step()
def embed(m: Ops, ids: Tensor) -> Tensor:
    """As the source does it. Build 9222 antialiases the table, and does not align its corners."""
    return qwen_layers.patch_embeddings(m) + m.image.resized(m.tensor("v.position_embd"), align_corners=True)


@step("fc1", "fc2")
def deepstack(m: Ops, x: Tensor) -> Tensor:
    normed = m.layer_norm("norm", qwen_layers.merged_patches(m, x))
    m.carried[f"deepstack.{m.hparams.layer}"] = m.merged.linear("fc2", m.gelu(m.merged.linear("fc1", normed)))
    return x


@step()
def append_deepstack(m: Ops, x: Tensor) -> Tensor:
    keys = (f"deepstack.{layer}" for layer in range(m.hparams.layers))
    return m.concat(x, *(m.carried[key] for key in keys if key in m.carried))


QWEN3_VL = Tower(
    projector_type="qwen3vl_merger",
    model_types=("qwen3_vl", "qwen3_vl_moe"),
    weights=WEIGHTS,
    describe=describe,
    graph=layers.tower_graph(
        embed,
        (
            qwen_layers.attention,
            qwen_layers.feed_forward,
            deepstack.under("v.deepstack.{n}.").only(lambda layer: layer.is_deepstack),
        ),
        layers.post_norm,
        qwen_layers.merger,
        append_deepstack.only(lambda hparams: bool(hparams.deepstack_layers)),
    ),
    hparams=Qwen3VisionHparams,
    tiles=qwen_layers.tiles,
    left_out={_MERGERS: "deepstack mergers that no layer uses"},
    config_defaults={
        **qwen_layers.CONFIG_DEFAULTS,
        "depth": 27,
        "hidden_size": 1152,
        "hidden_act": "gelu_pytorch_tanh",
        "intermediate_size": 4304,
        "patch_size": 16,
        "num_position_embeddings": 2304,
    },
    processor_defaults=qwen_layers.PROCESSOR_DEFAULTS,
    published_processor={**layers.SIGLIP_PIXELS, "min_pixels": 256**2, "max_pixels": 4096**2},
)
QWEN3_5 = QWEN3_VL.variant(
    model_types=("qwen3_5", "qwen3_5_moe"), describe=partial(describe, has_deepstack=False)
)
