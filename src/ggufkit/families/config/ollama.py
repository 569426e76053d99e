"""Files that Ollama 0.24 runs as another model. It has an engine of its own for some architectures."""

import math
from collections.abc import Callable, Iterator

from gguf import PoolingType

from ggufkit.engine.hparams import PERIOD_KEY, Hparams, slides_in_period, yarn_mscale
from ggufkit.runtime.progress import Reporter

MSCALE, MSCALE_ALL_DIM = "rope.scaling.mscale", "rope.scaling.mscale_all_dim"


def _attention_factor(hparams: Hparams, has_usual: bool) -> Iterator[str]:
    """It applies either YaRN's usual factor or none, and reads no other."""
    rope = hparams.rope
    usual = yarn_mscale(rope.factor) if rope.scaling == "yarn" else 1.0
    wanted, applied = rope.attention_factor * usual, usual if has_usual else 1.0
    if not math.isclose(wanted, applied, rel_tol=1e-4):
        yield f"takes YaRN's attention factor to be {applied:.3g}, not {wanted:.3g}"


def _layers(hparams: Hparams) -> list[Hparams]:
    return [hparams.at(layer) for layer in range(hparams.layers)]


def _period(hparams: Hparams, period: int) -> Iterator[str]:
    sliding = [bool(layer.window) for layer in _layers(hparams)]
    if any(sliding) and sliding != [slides_in_period(layer, period) for layer in range(len(sliding))]:
        yield f"gives full attention to one layer in {period}, whatever layer_types says"


def _widest(hparams: Hparams) -> Hparams:
    return next((layer for layer in _layers(hparams) if not layer.window), hparams)


def _qwen(hparams: Hparams) -> Iterator[str]:
    return _attention_factor(hparams, has_usual=False)


def _qwen3_vl(hparams: Hparams) -> Iterator[str]:
    if hparams.rope.factor != 1:
        yield "does not scale the rope as the config asks"


def _llama3_scaling(hparams: Hparams) -> Iterator[str]:
    if "rope_freqs.weight" in hparams.model.tensors:
        yield "ignores llama3 rope scaling"


def _mistral3(hparams: Hparams) -> Iterator[str]:
    yield from _attention_factor(hparams, has_usual=not hparams.real(MSCALE, 0.0))
    yield from _llama3_scaling(hparams)


def _llama4(hparams: Hparams) -> Iterator[str]:
    yield "runs Llama 4's RMSNorm as a LayerNorm"
    if hparams.model.metadata.scalar(hparams.key("use_qk_norm"), bool, True):
        yield "applies the QK norm in the layers without RoPE too"
    yield from _llama3_scaling(hparams)
    if hparams.rope.scaling == "yarn":
        yield "does not apply YaRN as the config asks"


def _gemma3(hparams: Hparams) -> Iterator[str]:
    full, window = _widest(hparams), hparams.count("attention.sliding_window", 0)
    yield from _period(hparams, 6)
    yield from _attention_factor(full, has_usual=False)
    if not window and full.rope.factor != 1:
        yield "scales the rope of only one layer in 6"
    if window < hparams.context:  # it takes these depths for the published models
        if hparams.layers in (34, 48, 62) and full.rope.factor != 8:
            yield f"takes the rope scaling factor to be 8 in a model of {hparams.layers} layers"
        if hparams.layers == 26 and hparams.real("final_logit_softcapping", 0.0):
            yield "ignores final_logit_softcapping in a model of 26 layers"


def _gemma3n(hparams: Hparams) -> Iterator[str]:
    yield "leaves out Gemma 3n's correct_output_scale and the soft cap of its logits"
    if _widest(hparams).rope.factor != 1:
        yield "scales the rope of the sliding layers too"


def _gemma4(hparams: Hparams) -> Iterator[str]:
    if _widest(hparams).rope.factor != 1:
        yield "ignores linear rope scaling"


def _gpt_oss(hparams: Hparams) -> Iterator[str]:
    yield from _period(hparams, 2)
    yield from _attention_factor(hparams, has_usual=True)
    if hparams.rope.scaling == "linear" and hparams.rope.factor != 1:
        yield "takes linear rope scaling for YaRN"


def _nemotron_h(hparams: Hparams) -> Iterator[str]:
    if hparams.count("expert_group_used_count", 0):
        yield "chooses experts without regard to their groups"


_DIFFERENCES: dict[str, Callable[[Hparams], Iterator[str]]] = {
    **dict.fromkeys(("qwen3", "qwen3moe", "qwen3next", "qwen35", "qwen35moe", "lfm2", "lfm2moe"), _qwen),
    **dict.fromkeys(("qwen3vl", "qwen3vlmoe"), _qwen3_vl),
    "mistral3": _mistral3,
    "gemma3": _gemma3,
    "gemma3n": _gemma3n,
    "gemma4": _gemma4,
    "llama4": _llama4,
    "gpt-oss": _gpt_oss,
    "nemotron_h_moe": _nemotron_h,
}
NO_EMBEDDINGS = (
    "qwen2",
    "qwen2vl",
    "qwen3vl",
    "qwen3vlmoe",
    "qwen3next",
    "qwen35",
    "qwen35moe",
    "gemma3",
    "gemma4",
    "lfm2",
    "modern-bert",
    "t5encoder",  # it loads, and gives other embeddings
)


def _nomic_bert(hparams: Hparams) -> Iterator[str]:
    yield "does not lowercase a text for nomic-bert, so words with capitals become other tokens"


def _embedding_gemma(hparams: Hparams) -> Iterator[str]:
    if hparams.count(PERIOD_KEY, 6) != 6:
        yield "gives full attention to one layer in 6, whatever layer_types says, and aborts without one"


_ENCODERS = {"nomic-bert": _nomic_bert, "gemma-embedding": _embedding_gemma}


def _decoder_embeddings(hparams: Hparams) -> Iterator[str]:
    """Only Qwen3 has its own engine for these. Its copy of llama.cpp pools none of the rest."""
    if hparams.model.architecture == "qwen3":
        if hparams.rope.factor != 1:
            yield "ignores the rope scaling of an embedding model"
    elif hparams.count("pooling_type", 0) != PoolingType.LAST:
        yield "takes the last token's embedding, whatever the pooling"


def _deepseek(hparams: Hparams, reporter: Reporter) -> None:
    """Its own engine takes only DeepSeek-V3's pre-tokenizer, and leaves the rest to its copy of llama.cpp."""
    if hparams.model.metadata.optional("tokenizer.ggml.pre", str) == "deepseek-v3":
        reporter.warn(
            "Ollama 0.24 runs this file in its own engine, which scales the attention scores differently and "
            "ignores the groups of experts. For Ollama, convert with --pre hunyuan-dense: that splits text "
            "alike, and Ollama then uses llama.cpp, which is not affected."
        )
    elif not hparams.count("attention.q_lora_rank", 0) and hparams.layers not in (26, 27):
        reporter.note("Ollama 0.24 cannot load this model, because it has no q_lora_rank. llama.cpp can.")


def _latent_experts(hparams: Hparams, reporter: Reporter) -> None:
    if hparams.count("moe_latent_size", 0):
        reporter.note("Ollama 0.24 cannot load a model with latent experts. llama.cpp can.")


_REPORTS = {"nemotron_h_moe": _latent_experts, "deepseek2": _deepseek}


def warn_of_ollama(hparams: Hparams, reporter: Reporter) -> None:
    architecture = hparams.model.architecture
    if report := _REPORTS.get(architecture):
        report(hparams, reporter)
    differences = None if hparams.model.purpose == "reranker" else _DIFFERENCES.get(architecture)
    if hparams.model.purpose == "embedding" and architecture != "bert":
        if architecture in NO_EMBEDDINGS:
            reporter.note(f"Ollama 0.24 cannot run a {architecture} embedding model. llama.cpp can.")
            return
        differences = _ENCODERS.get(architecture, _decoder_embeddings)
    if differences and (found := list(differences(hparams))):
        reporter.warn(
            f"Ollama 0.24 {', and '.join(found)}, and no key changes that. "
            "Its results will differ from the source's. llama.cpp is not affected."
        )
