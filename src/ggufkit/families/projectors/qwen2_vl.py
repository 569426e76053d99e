"""Qwen2-VL, and Qwen2.5-VL, which has RMSNorm, a gated MLP and window attention."""

from dataclasses import replace
from functools import partial

from ggufkit.engine.graph import Ops, Tensor, step
from ggufkit.engine.hparams import slides_in_period
from ggufkit.families.layers.decoder import glu
from ggufkit.families.projectors import layers, qwen_layers
from ggufkit.families.projectors.qwen_layers import BLOCK, MERGE_SIZE
from ggufkit.families.projectors.spec import Settings, Tower
from ggufkit.families.spec import Description
from ggufkit.families.table import Attention, FeedForward, Norm, with_biases
from ggufkit.format import model
from ggufkit.format.metadata import u32
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.config import Config

_WINDOW_PIXELS = 112  # llama.cpp fixes it in its code
_IMAGE_SIZE = 560  # llama.cpp needs the key, though it resizes no image to that
_UP, _DOWN = "hidden_size intermediate_size", "intermediate_size hidden_size"


class Qwen2VisionHparams(qwen_layers.QwenVisionHparams):
    @property
    def intermediate_size(self) -> int:  # type: ignore[override]
        """llama.cpp does not read the key, and its converter writes another size there for Qwen2-VL."""
        bias = self.model.tensors.get("v.blk.0.ffn_up.bias")
        return bias.row_length if bias else self.count("feed_forward_length")


def _describe(
    settings: Settings, hidden_size: int, intermediate_size: int, reporter: Reporter
) -> Description:
    if intermediate_size == hidden_size:
        # llama.cpp would take the MLP's two matrices for those of an old file, and swap them.
        raise settings.tower.unsupported("a vision tower whose intermediate size is its hidden size")
    sizes = {"hidden_size": hidden_size, "intermediate_size": intermediate_size, "image_size": _IMAGE_SIZE}
    return qwen_layers.describe(settings, sizes, reporter)


def describe_qwen2(settings: Settings, reporter: Reporter) -> Description:
    """Its config's hidden_size is the text model's."""
    hidden_size = settings.tower.count("embed_dim")
    return _describe(settings, hidden_size, int(hidden_size * settings.tower.real("mlp_ratio")), reporter)


def _window_tokens(window_size: int, patch_size: int) -> int:
    """Along a window's side."""
    return window_size // patch_size // MERGE_SIZE


def _full_attention_period(tower: Config) -> int:
    """0 if no layer has windows, since llama.cpp aborts on a period of 1."""
    depth, stated = tower.count("depth"), tower.whole_numbers("fullatt_block_indexes")
    full = [layer for layer in range(depth) if layer in stated]
    period = min(full, default=depth) + 1
    if full != [layer for layer in range(depth) if not slides_in_period(layer, period)]:
        raise tower.unsupported(f"fullatt_block_indexes that do not come at a fixed interval, {stated}")
    return period if period > 1 else 0


def describe_qwen2_5(settings: Settings, reporter: Reporter) -> Description:
    tower = settings.tower
    period, window_size = _full_attention_period(tower), tower.count("window_size")
    stated, fixed = (
        _window_tokens(size, tower.count("patch_size")) for size in (window_size, _WINDOW_PIXELS)
    )
    if period and (stated != fixed or not fixed):
        raise tower.unsupported(
            f"the window_size {window_size}", f"Its windows are {_WINDOW_PIXELS} pixels wide."
        )
    description = _describe(settings, tower.count("hidden_size"), tower.count("intermediate_size"), reporter)
    return description | {"n_wa_pattern": u32(period), "window_size": u32(window_size)}


def _third(index: int, tensor: model.Tensor, hparams: Qwen2VisionHparams) -> model.Tensor:
    """Of the fused matrix's rows, or of its bias."""
    size = hparams.hidden_size
    if tensor.shape == (3 * size,):
        return replace(
            tensor, shape=(size,), read=lambda *rows: tensor.read(*rows).reshape(3, -1)[index : index + 1]
        )
    return tensor.rows(index * size, (index + 1) * size) if tensor.shape == (size, 3 * size) else tensor


_QKV = {
    f"v.blk.{{n}}.attn_{name}.weight": Attention(
        f"{BLOCK}.attn.qkv.weight", "hidden_size hidden_size", partial(_third, index)
    )
    for index, name in enumerate("qkv")
}
_NORMS = {
    "v.post_ln.weight": Norm("visual.merger.ln_q.weight"),
    "v.blk.{n}.ln1.weight": Norm(f"{BLOCK}.norm1.weight"),
    "v.blk.{n}.ln2.weight": Norm(f"{BLOCK}.norm2.weight"),
}
_MLP = {
    "v.blk.{n}.ffn_up.weight": FeedForward(f"{BLOCK}.mlp.fc1.weight", _UP),
    "v.blk.{n}.ffn_down.weight": FeedForward(f"{BLOCK}.mlp.fc2.weight", _DOWN),
}
_GATED_MLP = {
    "v.blk.{n}.ffn_gate.weight": FeedForward(f"{BLOCK}.mlp.gate_proj.weight", _UP),
    "v.blk.{n}.ffn_up.weight": FeedForward(f"{BLOCK}.mlp.up_proj.weight", _UP),
    "v.blk.{n}.ffn_down.weight": FeedForward(f"{BLOCK}.mlp.down_proj.weight", _DOWN),
}
_BODY = {
    **qwen_layers.PATCH_EMBEDDING,
    **with_biases(_QKV),
    **qwen_layers.ATTENTION_OUTPUT,
    **qwen_layers.merger_weights("mlp.0", "mlp.2"),
}


@step()
def embed(m: Ops, ids: Tensor) -> Tensor:
    return qwen_layers.patch_embeddings(m)


def _windows(m: Ops) -> Tensor | None:
    """They start at the top left corner, so the last ones may be narrower."""
    period = m.hparams.count("n_wa_pattern", 0)
    if not (period and slides_in_period(m.hparams.layer, period)):
        return None
    side = _window_tokens(_WINDOW_PIXELS, m.hparams.count("patch_size")) * MERGE_SIZE
    rows, columns = m.image.coordinates()
    return rows // side * m.image.grid[1] + columns // side


@step("attn_q attn_k attn_v", "attn_out", residual=True)
def window_attention(m: Ops, x: Tensor) -> Tensor:
    return x + qwen_layers.attention_of(m, m.rms_norm("ln1", x), _windows(m))


@step("ffn_gate ffn_up", "ffn_down", residual=True)
def gated_feed_forward(m: Ops, x: Tensor) -> Tensor:
    return x + glu(m, partial(qwen_layers.activation, m), m.rms_norm("ln2", x))


@step()
def post_rms_norm(m: Ops, x: Tensor) -> Tensor:
    return m.rms_norm("v.post_ln", x)


QWEN2_VL = Tower(
    projector_type="qwen2vl_merger",
    model_types=("qwen2_vl",),
    weights=_BODY | with_biases(_NORMS | _MLP),
    describe=describe_qwen2,
    graph=layers.tower_graph(
        embed, (qwen_layers.attention, qwen_layers.feed_forward), layers.post_norm, qwen_layers.merger
    ),
    hparams=Qwen2VisionHparams,
    tiles=qwen_layers.tiles,
    config_defaults={
        **qwen_layers.CONFIG_DEFAULTS,
        "depth": 32,
        "embed_dim": 1280,
        "hidden_act": "quick_gelu",
        "mlp_ratio": 4,
        "patch_size": 14,
    },
    processor_defaults=qwen_layers.PROCESSOR_DEFAULTS,
    published_processor={"min_pixels": 56**2, "max_pixels": 3584**2},
)
QWEN2_5_VL = QWEN2_VL.variant(
    projector_type="qwen2.5vl_merger",
    model_types=("qwen2_5_vl",),
    weights=_BODY | _NORMS | with_biases(_GATED_MLP),
    describe=describe_qwen2_5,
    graph=layers.tower_graph(
        embed, (window_attention, gated_feed_forward), post_rms_norm, qwen_layers.merger
    ),
    config_defaults={
        "hidden_size": 3584,
        "hidden_act": "silu",
        "intermediate_size": 3420,
        "window_size": 112,
        "fullatt_block_indexes": [7, 15, 23, 31],
    },
)
