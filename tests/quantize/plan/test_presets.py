"""Every tensor's type, against `llama-quantize --dry-run`."""

import numpy as np
import pytest

from fixtures.shapes import settings, write_gguf
from ggufkit.imatrix.formats.legacy import legacy_bytes
from ggufkit.imatrix.statistics import Entry, Imatrix
from ggufkit.quantize.plan.presets import PRESETS

DENSE = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
ATTENTION = DENSE[:4]
T5 = ("attn_q", "attn_v", "attn_o", "ffn_down", "attn_rel_b")
MODELS = {
    "untied": {"layers": 19},
    "tied, grouped": {"layers": 16, "kv_heads": 1, "tied": True},
    "narrow": {"layers": 9, "hidden_size": 576, "heads": 9, "kv_heads": 3, "tied": True},
    "70B": {"layers": 80, "kv_heads": 1},
    "65B": {"layers": 80},
    "qwen2 72B": {"architecture": "qwen2", "layers": 80},
    "8 experts": {"layers": 10, "experts": 8, "kv_heads": 1},
    "4 experts": {"layers": 10, "experts": 4},
    "a shared expert": {
        "layers": 17,
        "experts": 4,
        "names": ("ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp"),
    },
    "falcon": {
        "architecture": "falcon",
        "layers": 17,
        "names": ("attn_qkv", "attn_output", "ffn_up", "ffn_down"),
    },
    "gpt2": {
        "architecture": "gpt2",
        "layers": 12,
        "names": ("attn_qkv", "ffn_down"),
        "extra": ("position_embd",),
    },
    "t5": {
        "architecture": "t5",
        "layers": 8,
        "names": (*T5, "cross_attn_v"),
        "stacks": ("enc.blk", "dec.blk"),
    },
}


def write_model(
    folder, architecture="llama", tied=False, experts=0, names=DENSE, stacks=("blk",), extra=(), **shape
):
    if experts:
        names = (*ATTENTION, "ffn_gate_inp", *(name for name in names if name not in DENSE))
    more = {"expert_count": experts, "expert_used_count": 2} if experts else {}
    keys = settings(**shape, **more, **{"attention.relative_buckets_count": 32})
    matrix = np.zeros((2, keys["embedding_length"]), np.float16)
    tensors = {f"{name}.weight": matrix for name in ("token_embd", *extra, *(() if tied else ("output",)))}
    for prefix in (f"{stack}.{layer}." for stack in stacks for layer in range(shape["layers"])):
        tensors[f"{prefix}attn_norm.weight"] = matrix[0].astype(np.float32)
        tensors |= {f"{prefix}{name}.weight": matrix for name in names}
        for name in ("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps") if experts else ():
            tensors[f"{prefix}{name}.weight"] = np.stack([matrix] * experts)
    entries = {
        name: Entry(np.ones((1, data.size // 2)), np.ones(1, int))
        for name, data in tensors.items()
        if data.ndim > 1
    }
    (folder / "imatrix.dat").write_bytes(legacy_bytes(Imatrix(entries, ("text",), 1, 512)))
    return write_gguf(folder / "model.gguf", architecture, keys, tensors)


def assert_same_types(gguf, llama, model, preset, *options):
    theirs = llama.planned_types(model, preset, *options)
    ours = gguf("quantize", "--dry-run", "--json", *options, model, preset).json["tensors"]
    assert {tensor["name"]: tensor["type"] for tensor in ours} == theirs, (preset, options)


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_every_preset_picks_llama_quantizes_types(gguf, llama, tmp_path, model):
    file = write_model(tmp_path, **MODELS[model])
    for preset in PRESETS:
        assert_same_types(gguf, llama, file, preset, "--imatrix", "imatrix.dat")
    for preset in ("Q4_0", "Q5_0", "IQ4_NL", "IQ4_XS"):  # the ones that an imatrix changes
        assert_same_types(gguf, llama, file, preset)


@pytest.mark.slow
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        "--pure",
        "--pure --output-tensor-type q8_0 --token-embedding-type Q5_K",
        "--pure --tensor-type attn_q=q8_0",
        "--leave-output-tensor",
        "--output-tensor-type f16",
        "--token-embedding-type q4_0",
        "--token-embedding-type q4_0 --output-tensor-type q5_1",
        "--tensor-type attn_q=q8_0 --tensor-type attn=q2_k",
        r"--tensor-type blk\.[0-2]\.attn_v=Q8_0 --tensor-type blk\.1\.ffn_down=iq4_xs",
        "--tensor-type token_embd=q5_0 --output-tensor-type q8_0",
        "--tensor-type-file rules.txt",
    ],
)
def test_options_mean_what_they_mean_in_llama_quantize(gguf, llama, tmp_path, options, tied):
    (tmp_path / "rules.txt").write_text("ffn_up=q5_k ATTN_K=q6_k\n\nffn_gate=bf16\n")
    assert_same_types(gguf, llama, write_model(tmp_path, layers=16, tied=tied), "Q4_K_M", *options.split())


def test_rows_that_fit_no_block_are_stored_as_f16(gguf, tmp_path):
    outcome = gguf("quantize", write_model(tmp_path, layers=1, hidden_size=100), "Q4_K_M", "--json")
    assert {tensor["type"] for tensor in outcome.json["tensors"]} == {"F16", "F32"}
    assert "not a multiple of 32" in outcome.err
