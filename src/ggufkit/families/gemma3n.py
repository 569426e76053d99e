"""Gemma 3n: Gemma 4's small models, with AltUp, LAuReL and sparse activations.

AltUp keeps four streams for each token, which lie side by side in the hidden states. A layer predicts all
four, runs on the first alone, and corrects each prediction by how far off the first was.
"""

import math
from dataclasses import replace
from statistics import NormalDist

import numpy as np

from ggufkit.engine.graph import Graph, Ops, Stack, Step, Tensor, step
from ggufkit.engine.hparams import PERIOD_KEY, slides_in_period
from ggufkit.families import gemma, gemma4
from ggufkit.families.config.rope import RopeSupport, describe_rope
from ggufkit.families.config.windows import FULL, SLIDING, sliding_layers
from ggufkit.families.layers import decoder
from ggufkit.families.layers.decoder import LAYER
from ggufkit.families.spec import Description, Stored, Weight
from ggufkit.families.table import FeedForward, Norm, Parameter, PerHead, Router
from ggufkit.format import model
from ggufkit.format.metadata import ValueType, numbers, u32
from ggufkit.format.views import computed_tensor, stacked
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.config import Config

# llama.cpp has all of these in its code, and reads no key for them.
_STREAMS, _PERIOD, _LAYERS_WITH_KEYS, _SPARSE_LAYERS, _SPARSITY = 4, 5, 20, 10, 0.95
_FIXED = {
    "altup_num_inputs": _STREAMS,
    "altup_active_idx": 0,
    "altup_correct_scale": True,
    "laurel_rank": 64,
    "hidden_size_per_layer_input": 256,
    "final_logit_softcapping": 30.0,
    "attention_bias": False,
}
_CUTOFF = NormalDist().inv_cdf(_SPARSITY)  # in standard deviations above the mean
_LEAST_MEAN_SQUARE = 1e-5  # of a projected stream


class Gemma3nHparams(gemma4.Gemma4Hparams):
    default_period = _PERIOD
    has_bidirectional_images = False
    logit_softcap = 30.0
    per_layer_dim, laurel_rank, streams, other_streams = 256, 64, _STREAMS, _STREAMS - 1

    @property
    def is_sliding(self) -> bool:
        return super(gemma4.Gemma4Hparams, self).is_sliding

    @property
    def head_dim(self) -> int:
        return super(gemma4.Gemma4Hparams, self).head_dim

    @property
    def first_sharing_layer(self) -> int:
        return _LAYERS_WITH_KEYS

    @property
    def has_values(self) -> bool:
        return self.has_keys

    @property
    def activation_size(self) -> int:
        return (_STREAMS + 1) * self.hidden_size


def _intermediate_size(config: Config) -> int:
    if not isinstance(config.fields.get("intermediate_size"), list):
        return config.count("intermediate_size")
    if len(sizes := set(config.whole_numbers("intermediate_size"))) != 1:
        raise config.unsupported("an intermediate_size that differs between layers")
    return sizes.pop()


def _require_usual_layers(config: Config, sliding: list[bool], sparse: list[bool]) -> None:
    layers = len(sliding)
    if all(sliding) or sliding != [slides_in_period(layer, _PERIOD) for layer in range(layers)]:
        raise config.unsupported(f"layer_types other than full attention in one layer of {_PERIOD}")
    if (shared := config.real("num_kv_shared_layers")) != max(layers - _LAYERS_WITH_KEYS, 0):
        raise config.unsupported(
            f"num_kv_shared_layers {shared:g} of {layers}, not all after the first {_LAYERS_WITH_KEYS}"
        )
    usual = [_SPARSITY * is_sparse for is_sparse in sparse]
    default = usual if layers > _SPARSE_LAYERS else []
    if (config.fields.get("activation_sparsity_pattern") or default) != usual:
        raise config.unsupported(
            f"an activation_sparsity_pattern other than {_SPARSITY} in the first {_SPARSE_LAYERS} layers"
        )


def describe_gemma3n(config: Config, reporter: Reporter) -> Description:
    decoder.require_activation(config, "hidden_activation", decoder.TANH_GELU)
    for field, fixed in _FIXED.items():
        if config.fields[field] != fixed:
            raise config.unsupported(f"the {field} {config.fields[field]!r} in place of {fixed!r}")
    sliding = sliding_layers(config, _PERIOD)
    sparse = [layer < _SPARSE_LAYERS for layer in range(len(sliding))]
    _require_usual_layers(config, sliding, sparse)
    head_dim = decoder.head_dim_of(config)
    local = describe_rope(config, head_dim, RopeSupport(kinds=()), SLIDING).hparams["rope.freq_base"]
    return decoder.describe_shape(config.with_fields(intermediate_size=_intermediate_size(config))) | {
        **describe_rope(config, head_dim, RopeSupport(("linear",)), FULL).hparams,
        "rope.freq_base_swa": local,
        "attention.sliding_window": u32(config.count("sliding_window")),
        # Only Ollama reads the rest.
        "rope.freq_base_local": local,
        PERIOD_KEY: numbers(ValueType.BOOL, sliding),
        "attention.shared_kv_layers": u32(max(len(sliding) - _LAYERS_WITH_KEYS, 0)),
        "activation_sparsity_scale": numbers(ValueType.FLOAT32, [_CUTOFF * on for on in sparse]),
        "altup.active_idx": u32(0),
        "altup.num_inputs": u32(_STREAMS),
        "embedding_length_per_layer_input": u32(Gemma3nHparams.per_layer_dim),
    }


def _projections(module: str) -> Weight:
    def assemble(stored: Stored, hparams: Gemma3nHparams) -> model.Tensor:
        return stacked([stored.take(f"model.{module}.{n}.weight") for n in range(hparams.other_streams)])

    return PerHead(assemble, "hidden_size hidden_size other_streams")


def _required_by_llama_cpp(weight: Weight) -> Weight:
    """Layers that share keys never use their own, and transformers 5 no longer saves them."""

    def assemble(stored: Stored, layer: Gemma3nHparams) -> model.Tensor:
        if layer.has_keys or (name := str(weight.source)) in stored:
            return stored.take(str(weight.source))
        info = model.TensorInfo(name, weight.shape_for(layer), model.TensorType.BF16)
        return computed_tensor(info, lambda start, stop: np.zeros((stop - start, info.row_length), "f4"))

    return replace(weight, source=assemble)


_ALTUP, _LAUREL = f"{LAYER}.altup", f"{LAYER}.laurel"
_BODY = gemma.WEIGHTS | decoder.QK_NORM | gemma4.LAYER_INPUTS
_KEYS_AND_VALUES = [f"blk.{{n}}.{name}.weight" for name in ("attn_k", "attn_v", "attn_k_norm")]
WEIGHTS = {
    **_BODY,
    **{name: _required_by_llama_cpp(_BODY[name]) for name in _KEYS_AND_VALUES},
    "altup_proj.weight": _projections("altup_projections"),
    "altup_unembd_proj.weight": _projections("altup_unembed_projections"),
    "blk.{n}.altup_router_norm.weight": Norm(f"{_ALTUP}.router_norm.weight"),
    "blk.{n}.altup_router.weight": Router(f"{_ALTUP}.modality_router.weight", "hidden_size streams"),
    "blk.{n}.altup_predict_coef.weight": Router(
        f"{_ALTUP}.prediction_coefs.weight", "streams streams*streams"
    ),
    "blk.{n}.altup_correct_coef.weight": Router(f"{_ALTUP}.correction_coefs.weight", "streams streams"),
    "blk.{n}.altup_correct_scale.weight": Parameter(f"{_ALTUP}.correct_output_scale"),
    "blk.{n}.laurel_l.weight": FeedForward(f"{_LAUREL}.linear_left.weight", "hidden_size laurel_rank"),
    "blk.{n}.laurel_r.weight": FeedForward(f"{_LAUREL}.linear_right.weight", "laurel_rank hidden_size"),
    "blk.{n}.laurel_post_norm.weight": Norm(f"{_LAUREL}.post_laurel_norm.weight"),
}


def _streams(m: Ops, x: Tensor) -> Tensor:
    """As [batch, tokens, streams, hidden size]."""
    return x.reshape(*x.shape[:2], -1, m.hparams.hidden_size)


def _rms(x: Tensor) -> Tensor:
    """Its gradient is finite in padding too."""
    return x.square().mean(-1, keepdim=True).clamp(min=1e-30).sqrt()


def _projected(m: Ops, name: str, others: Tensor, first: Tensor) -> Tensor:
    """The other streams, each through its own matrix, with the magnitude of the first."""
    projected = m.per_head(name, others)
    return projected * (_rms(first)[:, :, None] / _rms(projected).clamp(min=math.sqrt(_LEAST_MEAN_SQUARE)))


def _coefficients(m: Ops, name: str, x: Tensor) -> Tensor:
    routed = m.linear("altup_router", m.rms_norm("altup_router_norm", x) / m.hparams.hidden_size)
    return m.linear(name, routed.tanh())


@step("per_layer_model_proj altup_proj")
def embed(m: Ops, ids: Tensor) -> Tensor:
    x = gemma4.embed.forward(m, ids)
    copies = x[:, :, None].expand(-1, -1, _STREAMS - 1, -1)
    return m.concat(x, _projected(m, "altup_proj", copies, x).flatten(2))


def _predict_and(attention: Step) -> Step:
    """Gives the four predictions, and after them the first as attention and LAuReL leave it."""
    projections, output = attention.shared_inputs

    @step("altup_router", "altup_predict_coef", f"{projections} laurel_l", output, "laurel_r")
    def predict_and_attend(m: Ops, x: Tensor) -> Tensor:
        streams = _streams(m, x)
        mixing = _coefficients(m, "altup_predict_coef", streams[:, :, 0])
        predicted = streams + mixing.reshape(*x.shape[:2], _STREAMS, _STREAMS) @ streams
        attended, normed = attention.forward(m, first := predicted[:, :, 0]), m.rms_norm("attn_norm", first)
        laurel = normed + m.rms_norm("laurel_post_norm", m.linear("laurel_r", m.linear("laurel_l", normed)))
        return m.concat(predicted.flatten(2), (attended + laurel) / math.sqrt(2))

    return predict_and_attend


@step("ffn_gate ffn_up", "ffn_down", "altup_router", "altup_correct_coef")
def feed_forward_and_correct(m: Ops, x: Tensor) -> Tensor:
    def activation(gate: Tensor) -> Tensor:
        if m.hparams.layer < _SPARSE_LAYERS:  # the top values, if they were Gaussian
            gate = gate - gate.mean(-1, keepdim=True)
            gate = (gate - _CUTOFF * _rms(gate)).relu()
        return m.gelu(gate)

    predicted, active = _streams(m, x)[:, :, :-1], _streams(m, x)[:, :, -1]
    active = active + m.rms_norm("post_ffw_norm", decoder.glu(m, activation, m.rms_norm("ffn_norm", active)))
    gains = _coefficients(m, "altup_correct_coef", active) + 1
    return (predicted + gains[..., None] * (active - predicted[:, :, 0])[:, :, None]).flatten(2)


@step("inp_gate", "proj")
def add_layer_input(m: Ops, x: Tensor) -> Tensor:
    first, others = _streams(m, x)[:, :, 0], _streams(m, x)[:, :, 1:]
    added = gemma4.layer_input(m, first * m.tensor("altup_correct_scale"))
    return m.concat(first, (others + added[:, :, None]).flatten(2))


@step("altup_unembd_proj")
def merge_streams(m: Ops, x: Tensor) -> Tensor:
    first, others = _streams(m, x)[:, :, 0], _streams(m, x)[:, :, 1:]
    total = first + _projected(m, "altup_unembd_proj", others, first).sum(2)
    return m.rms_norm("output_norm", total / _STREAMS)


_LAYER = (
    _predict_and(gemma4.attention).only(lambda layer: layer.has_keys),
    _predict_and(gemma4.shared_kv_attention).only(lambda layer: not layer.has_keys),
    feed_forward_and_correct,
    add_layer_input,
)
GEMMA3N = gemma.GEMMA3.variant(
    title="Gemma 3n",
    limits="Text only. See [Gemma 3n](#gemma-3n)",
    architecture="gemma3n",
    model_type="gemma3n_text",
    other_model_types=("gemma3n",),
    classes=("Gemma3nForCausalLM", "Gemma3nForConditionalGeneration", "Gemma3nTextModel", "Gemma3nModel"),
    weights=WEIGHTS,
    describe=describe_gemma3n,
    graph=Graph((Stack(embed, _LAYER, merge_streams),), gemma.head),
    hparams=Gemma3nHparams,
    without_lora=("per_layer_model_proj.weight", "blk.{n}.altup_router.weight"),
    config_keys=f"""
        {gemma.GEMMA3.config_keys} vocab_size_per_layer_input activation_sparsity_pattern altup_coef_clip
        altup_lr_multiplier
    """,
    config_defaults={
        **_FIXED,
        "hidden_size": 2048,
        "intermediate_size": 16384,
        "num_hidden_layers": 35,
        "num_key_value_heads": 2,
        "max_position_embeddings": 32768,
        "sliding_window": 512,
        "num_kv_shared_layers": 15,
    },
)
