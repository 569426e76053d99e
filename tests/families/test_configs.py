"""Configs as people edit and publish them: scaled and limited contexts, rope twice over, and custom code."""

import shutil

import pytest
import transformers

import ggufkit
from fixtures.checkpoints import DECODER, edit_config, mean_divergence, reference_logits, save_checkpoint
from fixtures.comparison import FULL, IDS, NARROW, SLIDING, TIED, assert_runs_as, convert
from fixtures.families.gemma import GEMMA2
from fixtures.readers import metadata_of
from fixtures.tokenizers import write_json
from ggufkit.convert.custom_code import check_custom_code
from ggufkit.families import all_families, family_of_config
from ggufkit.families.config.context import claim_context
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.config import Config

ORIGINAL = "original_max_position_embeddings"
YARN, LINEAR = {"rope_type": "yarn", "factor": 4.0}, {"rope_type": "linear", "factor": 4.0}
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, ORIGINAL: 64}
WINDOW = {"use_sliding_window": True, "sliding_window": 100}


def described(tmp_path, model_type, fields, keep=False):
    fields = DECODER | TIED | {"model_type": model_type} | fields
    family, config = family_of_config(Config(tmp_path / "config.json", fields))
    return claim_context(config, family.describe(config, Reporter()), keep, Reporter()).hparams


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    rope = {"rope_type": "default", "rope_theta": 500.0}
    return save_checkpoint(tmp_path_factory.mktemp("qwen") / "m", "qwen3", **NARROW, rope_parameters=rope)


@pytest.fixture
def qwen(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "qwen")


# max_position_embeddings is 1,024.
@pytest.mark.parametrize(
    ("model_type", "fields", "context"),
    [
        ("qwen2", {"rope_scaling": YARN | {ORIGINAL: 1024}}, 4096),
        ("qwen3", {"rope_scaling": YARN | {ORIGINAL: 800}}, 3200),
        ("qwen3_5_text", {"rope_parameters": YARN, "num_hidden_layers": 4}, 4096),
        ("llama", {"rope_scaling": YARN | {ORIGINAL: 256}}, 1024),
        ("llama", {"rope_scaling": YARN | {ORIGINAL: 128}}, 1024),
        ("llama", {"rope_scaling": YARN | {ORIGINAL: 2048}}, 1024),
        ("llama", {"rope_scaling": LINEAR}, 1024),
        ("llama", {"rope_scaling": LINEAR | {ORIGINAL: 1024}}, 4096),
        ("llama", {"rope_scaling": LINEAR, "max_sequence_length": 4096}, 4096),
        ("llama", {"rope_scaling": LLAMA3}, 1024),
        ("gemma3_text", {"rope_parameters": {FULL: LINEAR}, "num_hidden_layers": 6}, 1024),
        ("gemma3_text", {"rope_parameters": {FULL: YARN}, "num_hidden_layers": 6}, 4096),
        ("mistral", WINDOW, 100),
        ("mistral", WINDOW | {"layer_types": [FULL] * 2}, 1024),
        ("mistral", {"sliding_window": 2000}, 1024),
        ("mistral", {"sliding_window": 2000, "rope_scaling": YARN}, 2000),
        ("mixtral", WINDOW, 100),
        ("qwen2", {"sliding_window": 100, "max_window_layers": 0}, 1024),
        ("qwen2", WINDOW | {"max_window_layers": 2}, 1024),
        ("qwen2", WINDOW | {"max_window_layers": 1}, 100),
        ("qwen3", WINDOW | {"layer_types": [FULL, SLIDING]}, 100),
        ("qwen3_moe", WINDOW | {"norm_topk_prob": True}, 100),
        ("gemma2", WINDOW, 1024),
    ],
)
def test_context_length(model_type, fields, context, tmp_path):
    assert described(tmp_path, model_type, fields)["context_length"].data == context
    assert described(tmp_path, model_type, fields, keep=True)["context_length"].data == 1024


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "fields", "context"),
    [
        ("qwen3", {"max_position_embeddings": 16, "rope_parameters": YARN}, 64),
        (
            "gemma2",
            GEMMA2 | {"max_position_embeddings": 16, "rope_parameters": YARN, "layer_types": [FULL] * 2},
            64,
        ),
        ("mistral", {"sliding_window": 64, "rope_parameters": YARN}, 64),
        (
            "llama",
            {"max_position_embeddings": 64, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}},
            64,
        ),
    ],
)
def test_the_file_is_its_source_throughout_the_context_it_claims(
    model_type, fields, context, llama, tmp_path
):
    folder = save_checkpoint(tmp_path / "model", model_type, **NARROW | fields)
    file, said = convert(folder)
    keys = metadata_of(file)
    assert keys[f"{keys['general.architecture']}.context_length"] == context == len(IDS)
    assert f"{context} tokens" in said
    assert_runs_as(reference_logits(folder, IDS), file, llama)
    if model_type in ("mistral", "llama"):
        with llama.load(file) as loaded:
            assert mean_divergence(reference_logits(folder, 2 * IDS), loaded.logits(2 * IDS)) > 1e-2


def test_keeping_the_configs_context_is_warned_of(qwen, gguf):
    edit_config(qwen, **WINDOW, layer_types=[SLIDING] * 2)
    done = gguf("convert", qwen, "--keep-context-length", "-o", "m.gguf")
    assert "100 tokens" in done.err
    assert metadata_of("m.gguf")["qwen3.context_length"] == 1024


def rope(theta, **fields):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": theta, **fields}}


LAYERED = {"rope_parameters": {FULL: LINEAR | {"rope_theta": 500.0}, SLIDING: {"rope_theta": 50.0}}}


def nested(**outer):
    return {"model_type": "mistral3", "text_config": {"model_type": "mistral", **rope(500.0)}, **outer}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (
            rope(500.0) | {"rope_theta": 9.0, "rope_scaling": YARN},
            "rope_theta is 9.0, and rope_parameters.rope_theta is 500.0",
        ),
        (rope(500.0) | {"rope_theta": 9.0}, "rope_theta is 9.0"),
        (rope(500.0) | {"rope_scaling": YARN}, "takes rope_theta to be 10000.0"),
        (rope(1e4) | {"rope_scaling": YARN, "model_type": "mixtral"}, "takes rope_theta to be 1000000.0"),
        (rope(1e4, **LINEAR) | {"rope_scaling": YARN}, "rope_scaling.rope_type is 'yarn'"),
        (rope(1e4, **YARN) | {"rope_scaling": {"type": "yarn", "factor": 2}}, "rope_scaling.factor is 2"),
        (rope(1e4, **YARN, attention_factor=2) | {"rope_scaling": YARN}, "has no attention_factor"),
        (
            {"rope_theta": 9.0, "rope_scaling": YARN | {"rope_theta": 500.0}},
            "rope_scaling.rope_theta is 500.0",
        ),
        (LAYERED | {"model_type": "gemma3_text", "rope_theta": 9.0}, "full_attention.rope_theta is 500.0"),
        (LAYERED | {"model_type": "gemma3_text", "rope_local_base_freq": 9.0}, "rope_local_base_freq is 9.0"),
        (nested(rope_theta=9.0), "rope_theta is 9.0 at the top level"),
        (nested(rope_scaling=YARN), "rope_scaling.rope_type is 'yarn' at the top level"),
    ],
)
def test_rope_settings_that_conflict_are_refused(fields, cause, gguf, tmp_path):
    write_json(tmp_path / "model/config.json", {"model_type": "llama"} | fields)
    assert gguf("convert", "model", status=1).failed_with("conflict", cause)


@pytest.mark.parametrize(
    "pasted",
    [
        {"rope_theta": 500, "rope_scaling": None},
        {"rope_theta": 500, "rope_scaling": {"type": "yarn", "factor": 4.0}},
        {"rope_scaling": YARN | {"rope_theta": 500.0}},
    ],
)
def test_rope_settings_that_agree_are_read_as_transformers_does(pasted, qwen, llama):
    edit_config(qwen, **pasted)
    assert_runs_as(reference_logits(qwen, IDS), convert(qwen)[0], llama)


OWN_CODE = {"auto_map": {"AutoModelForCausalLM": "modeling_own.OwnForCausalLM"}}


def test_settings_of_custom_code_need_the_users_word(qwen, gguf):
    (qwen / "modeling_own.py").write_text("raise SystemExit('the code was run')")
    edit_config(qwen, **OWN_CODE, scale_emb=12, use_rope=False, unsloth_version="1", unset=None)
    assert gguf("convert", qwen, status=1).failed_with(
        "read: 'scale_emb', 'use_rope'.", "--ignore-custom-code"
    )
    done = gguf("convert", qwen, "--ignore-custom-code", "--dry-run")
    assert "'scale_emb'" in done.err
    edit_config(qwen, auto_map={"AutoTokenizer": ["tokenization_own.Own", None]})
    done = gguf("convert", qwen, "--dry-run")
    assert "auto_map" not in done.err


def check(tmp_path, fields):
    whole = Config(tmp_path / "config.json", fields | OWN_CODE)
    family, text = family_of_config(whole)
    events = []
    check_custom_code(whole, text, family, False, Reporter(events.append))
    return [event.warning for event in events]


@pytest.mark.slow
@pytest.mark.parametrize(
    "model_type",
    [
        name
        for family in all_families()
        for name in (family.model_type, *family.other_model_types)
        if name in transformers.CONFIG_MAPPING
    ]
    + ["mistral3"],
)
def test_every_stock_setting_is_known_beside_custom_code(model_type, tmp_path):
    """Nulls are filled in, because they would count as absent."""
    fields = transformers.AutoConfig.for_model(model_type).to_dict()
    text = fields.get("text_config", fields)
    text |= {key: 1 for key, value in text.items() if value is None and key != "architectures"}
    assert check(tmp_path, fields) == [False]
    text["scale_depth"] = 1.4
    with pytest.raises(ggufkit.GgufkitError, match=r"read: 'scale_depth'\."):
        check(tmp_path, fields)


def test_a_setting_of_another_family_is_custom(tmp_path):
    assert check(tmp_path, {"model_type": "phi3", "sliding_window": 2047, "embd_pdrop": 0.0}) == [False]
    with pytest.raises(ggufkit.GgufkitError, match="'sliding_window'"):
        check(tmp_path, {"model_type": "llama", "sliding_window": 2047})
    with pytest.raises(ggufkit.GgufkitError, match="model_type 'own'"):
        check(tmp_path, {"model_type": "own", "architectures": ["LlamaForCausalLM"]})


def test_an_unsupported_architecture_has_a_way_out(gguf, tmp_path):
    write_json(tmp_path / "model/config.json", {"architectures": ["MambaForCausalLM"]})
    outcome = gguf("convert", "model", status=1)
    assert outcome.failed_with("MambaForCausalLM", "convert_hf_to_gguf.py", "`gguf quantize` then works")
    assert "LlamaForCausalLM" not in outcome.err
