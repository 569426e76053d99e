"""What vision towers share: the usual keys, SigLIP's table, and the steps of a vision transformer."""

from collections.abc import Callable, Mapping

import numpy as np

from ggufkit.engine.graph import Graph, Ops, Stack, Step, Tensor, step
from ggufkit.families.layers.decoder import GELU, require_activation
from ggufkit.families.projectors.spec import Settings, Size, Tile, VisionHparams
from ggufkit.families.spec import Description
from ggufkit.families.table import Attention, Convolution, FeedForward, Norm, Parameter, Table, with_biases
from ggufkit.format.metadata import Value, ValueType, boolean, f32, numbers, u32
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.config import Config

PATCH_KERNELS = "patch_size patch_size 3 hidden_size"
SIGLIP_PIXELS = {"image_mean": 0.5, "image_std": 0.5}
USES_GELU = {"clip.use_gelu": boolean(True)}
USES_SILU = {"clip.use_silu": boolean(True)}


class SiglipHparams(VisionHparams):
    @property
    def positions(self) -> int:
        return (self.image_size // self.patch_size) ** 2


def _channels(processor: Config, field: str) -> np.ndarray:
    given = processor.fields.get(field)
    values = given if isinstance(given, list) else [given] * 3
    if len(values) != 3:
        raise processor.unsupported(f"{len(values)} channels ({field})")
    return np.array([Config(processor.path, {field: value}).real(field) for value in values])


def describe_pixels(processor: Config) -> dict[str, Value]:
    """llama.cpp always divides by 255, so any other scale is folded into the mean and the deviation."""
    scale = 255 * (processor.real("rescale_factor", 1 / 255) if processor.flag("do_rescale", True) else 1)
    mean, std = np.zeros(3), np.ones(3)
    if processor.flag("do_normalize", True):
        mean, std = _channels(processor, "image_mean"), _channels(processor, "image_std")
    if scale <= 0 or not std.all():
        raise processor.unsupported("a rescale_factor or an image_std of zero")
    floats = ValueType.FLOAT32
    return {"image_mean": numbers(floats, mean / scale), "image_std": numbers(floats, std / scale)}


def longest_edge(processor: Config, field: str, default: int) -> int:
    """A size is one number, or an object with a longest_edge or with both sides."""
    if not isinstance(processor.fields.get(field), dict):
        return processor.count(field, default)
    size = processor.section(field)
    return max(
        (size.count(key) for key in ("longest_edge", "height", "width") if key in size), default=default
    )


def switched(settings: Settings, config: Config, field: str, pattern: str, what: str) -> dict[str, str]:
    """The projector's optional weights as `Description.unused`, if the config turns them off."""
    pattern, what = rf"multi_modal_projector\.{pattern}", f"the projector's {what}"
    if not config.flag(field, False):
        return {pattern: f"{what}, which {field} turns off"}
    if not settings.stores(pattern):
        raise GgufkitError(f"{config.path} asks for {what} ({field}), which the weights lack.")
    return {}


def report_token_limits(wanted: tuple[int, int], fixed: tuple[int, int], reporter: Reporter) -> None:
    """A lower maximum matters most, since the model would then see images larger than it was meant to."""
    if wanted != fixed:
        (reporter.warn if wanted[1] < fixed[1] else reporter.note)(
            f"The processor gives an image {wanted[0]:,} to {wanted[1]:,} tokens, but llama.cpp gives it "
            f"{fixed[0]} to {fixed[1]:,}, whatever the file says. For the processor's limits, "
            f"run it with `--image-min-tokens {wanted[0]} --image-max-tokens {wanted[1]}`."
        )


def tile_grid(grid: Size, side: int, before: Callable[[int, int], str]) -> list[Tile]:
    """Row by row, of the image padded to fill them. `before` takes a row and a column, counted from 1."""
    columns, rows = grid
    size = columns * side, rows * side
    return [
        Tile(
            size, before(y + 1, x + 1), box=(x * side, y * side, (x + 1) * side, (y + 1) * side), padded=True
        )
        for y in range(rows)
        for x in range(columns)
    ]


def describe_vision(settings: Settings, fields: Mapping[str, str] | None = None) -> dict[str, Value]:
    """The sizes and the pixels. `fields` has the config's own names for those that it spells otherwise."""
    tower, names = settings.tower, fields or {}
    if tower.count(names.get("num_channels", "num_channels"), 3) != 3:
        raise tower.unsupported("images that are not RGB")
    sizes = {
        "block_count": "num_hidden_layers",
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "attention.head_count": "num_attention_heads",
        "image_size": "image_size",
        "patch_size": "patch_size",
    }
    return {
        **{key: u32(tower.count(names.get(field, field))) for key, field in sizes.items()},
        "projection_dim": u32(settings.text_hidden_size),
        "attention.layer_norm_epsilon": f32(tower.real(names.get("layer_norm_eps", "layer_norm_eps"), 1e-6)),
        **describe_pixels(settings.processor),
    }


def describe_siglip(settings: Settings) -> Description:
    require_activation(settings.tower, "hidden_act", GELU)
    if settings.tower.count("intermediate_size") == settings.tower.count("hidden_size"):
        # llama.cpp would take the MLP's two matrices for those of an old file, and swap them.
        raise settings.tower.unsupported("a vision tower whose intermediate_size is its hidden_size")
    return Description(describe_vision(settings), other_keys=USES_GELU)


def siglip_weights(module: str) -> Table:
    """It takes hparams with `positions`."""
    layer, square = f"{module}.encoder.layers.{{n}}", "hidden_size hidden_size"
    up, down = "hidden_size intermediate_size", "intermediate_size hidden_size"
    biased = {
        "v.patch_embd.weight": Convolution(f"{module}.embeddings.patch_embedding.weight", PATCH_KERNELS),
        "v.post_ln.weight": Norm(f"{module}.post_layernorm.weight"),
        "v.blk.{n}.ln1.weight": Norm(f"{layer}.layer_norm1.weight"),
        "v.blk.{n}.attn_q.weight": Attention(f"{layer}.self_attn.q_proj.weight", square),
        "v.blk.{n}.attn_k.weight": Attention(f"{layer}.self_attn.k_proj.weight", square),
        "v.blk.{n}.attn_v.weight": Attention(f"{layer}.self_attn.v_proj.weight", square),
        "v.blk.{n}.attn_out.weight": Attention(f"{layer}.self_attn.out_proj.weight", square),
        "v.blk.{n}.ln2.weight": Norm(f"{layer}.layer_norm2.weight"),
        "v.blk.{n}.ffn_up.weight": FeedForward(f"{layer}.mlp.fc1.weight", up),
        "v.blk.{n}.ffn_down.weight": FeedForward(f"{layer}.mlp.fc2.weight", down),
    }
    positions = Parameter(f"{module}.embeddings.position_embedding.weight", "hidden_size positions")
    return {"v.position_embd.weight": positions, **with_biases(biased)}


def patch_embeddings(m: Ops) -> Tensor:
    return m.add_bias("v.patch_embd", m.image.convolve(m.image.pixels(), m.tensor("v.patch_embd")))


@step()
def siglip_embed(m: Ops, ids: Tensor) -> Tensor:
    return patch_embeddings(m) + m.tensor("v.position_embd")


@step("attn_q attn_k attn_v", "attn_out", residual=True)
def attention(m: Ops, x: Tensor) -> Tensor:
    return x + m.linear("attn_out", m.attend(*m.qkv(m.layer_norm("ln1", x)), causal=False))


@step("ffn_up", "ffn_down", residual=True)
def feed_forward(m: Ops, x: Tensor) -> Tensor:
    return x + m.linear("ffn_down", m.gelu(m.linear("ffn_up", m.layer_norm("ln2", x))))


@step()
def post_norm(m: Ops, x: Tensor) -> Tensor:
    return m.layer_norm("v.post_ln", x)


@step()
def _unchanged(m: Ops, x: Tensor) -> Tensor:
    return x


def tower_graph(embed: Step, layer: tuple[Step, ...], final_norm: Step | None, *projector: Step) -> Graph:
    """The steps of `projector` name their tensors without `mm.`, and their tokens are the merged patches."""
    merged = Stack(
        None,
        tuple(each.under("mm.") for each in projector),
        None,
        "mm",
        depth=lambda hparams: 1,
        tokens=lambda chunk, hparams: [0] * (len(chunk) // hparams.merge_size**2),
    )
    return Graph((Stack(embed, layer, final_norm, "v.blk"), merged), _unchanged)
