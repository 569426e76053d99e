"""A model as ANEMLL holds it: queries and keys in transformers' order, and a head of its own."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ggufkit.coreml.palette import GROUP
from ggufkit.engine.graph import Ops, Tensor, step
from ggufkit.engine.hparams import Hparams
from ggufkit.engine.network import Network
from ggufkit.families import family_of_model, network_of
from ggufkit.families.layers import decoder
from ggufkit.families.layers.transforms import permute_qk
from ggufkit.format.model import PURPOSE_NAMES, Model
from ggufkit.format.model import Tensor as Weights
from ggufkit.runtime.errors import GgufkitError, problems_error

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
LAYER_MATRICES = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
_ARCHITECTURES = ("llama", "qwen2", "qwen3")

# Sees each activation that the packages will hold: its name, its layer's step, and its values.
Watch = Callable[[str, Ops, Tensor], Tensor]


def require_supported(model: Model) -> None:
    if model.architecture not in _ARCHITECTURES:
        what = f"its architecture is {model.architecture}"
    elif model.purpose != "decoder":
        what = f"it is {PURPOSE_NAMES[model.purpose]}"
    elif model.hparam("expert_count"):
        what = "it is a mixture of experts"
    elif problems := family_of_model(model).tensor_problems(model):
        raise problems_error(f"The model is not a whole {model.architecture} model", problems)
    elif (hparams := network_of(model).hparams).rope.dim != hparams.head_dim:
        what = "its rope turns only part of each head"
    elif any(size % GROUP for size in (hparams.hidden_size, hparams.intermediate_size, hparams.head_dim)):
        what = f"its hidden size, intermediate size and head dim are not all multiples of {GROUP}"
    else:
        return
    raise GgufkitError(
        f"This model has no Core ML form: {what}.", "Dense Llama, Qwen2.5 and Qwen3 text models have one."
    )


def _with_queries_and_keys(model: Model, change: Callable[[Weights, Hparams], Weights]) -> Model:
    """A Llama's GGUF file interleaves each head's halves. Tables go by neighbouring rows, so that matters."""
    if model.architecture != "llama":
        return model
    hparams, tensors = network_of(model).hparams, dict(model.tensors)
    for name in (name for name in tensors if ".attn_q." in name or ".attn_k." in name):
        tensors[name] = change(tensors[name], hparams)
    return replace(model, tensors=tensors)


def from_gguf(model: Model) -> Model:
    require_supported(model)
    model = _with_queries_and_keys(model, partial(permute_qk, inverse=True))
    return replace(model, tensors={HEAD: replace(model.tensors[EMBEDDING], name=HEAD)} | model.tensors)


def to_gguf(model: Model) -> Model:
    return _with_queries_and_keys(model, permute_qk)


def decoder_network(model: Model, watch: Watch | None = None) -> Network:
    """Of a model that `from_gguf` gave."""
    see: Watch = watch or (lambda name, m, x: x)

    @step("attn_q attn_k attn_v", "attn_output", residual=True, eager_attention=bool(watch))
    def attention(m: Ops, x: Tensor) -> Tensor:
        normed = see("attn_norm", m, m.rms_norm("attn_norm", see("residual", m, x)))
        q, k, v = (see(name, m, m.heads(m.linear(name, normed))) for name in LAYER_MATRICES[:3])
        if m.has("attn_q_norm"):
            q, k = m.rms_norm("attn_q_norm", q), m.rms_norm("attn_k_norm", k)
        q, k = (see("rope", m, each) for each in m.rope("neox", q, k, freq_factors="rope_freqs"))
        mixed = m.attend(q, k, v, score_mod=(lambda scores: see("scores", m, scores)) if watch else None)
        return x + see("added", m, m.linear("attn_output", mixed))

    @step("ffn_gate ffn_up", "ffn_down", residual=True)
    def feed_forward(m: Ops, x: Tensor) -> Tensor:
        normed = see("ffn_norm", m, m.rms_norm("ffn_norm", see("residual", m, x)))
        gate = m.silu(see("ffn_gate", m, m.linear("ffn_gate", normed)))
        gated = see("gated", m, gate.mul_(see("gated", m, m.linear("ffn_up", normed))))
        return x + see("added", m, m.linear("ffn_down", gated))

    @step()
    def final_norm(m: Ops, x: Tensor) -> Tensor:
        return see("output_norm", m, m.rms_norm("output_norm", see("residual", m, x)))

    return replace(network_of(model), graph=decoder.decoder_graph(attention, feed_forward, norm=final_norm))
