"""Korean models that llama.cpp runs under another family's architecture."""

import pytest

from fixtures.checkpoints import DECODER, edit_config, reference_logits, save_checkpoint
from fixtures.comparison import IDS, NARROW, TIED, assert_runs_as, convert
from fixtures.families.hyperclovax import THINK
from fixtures.readers import metadata_of
from fixtures.tokenizers import write_json

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "sizes",
    [
        {"hidden_size": 224, "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 32},
        {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32},
    ],
    ids=["kanana-1.5-2.1b", "HyperCLOVAX-SEED-Text-Instruct-0.5B"],
)
def test_a_llama_whose_heads_exceed_its_hidden_size(sizes, gguf, tmp_path):
    """Kanana's heads do not divide it either, which only the Mistral of transformers 5 allows."""
    folder = save_checkpoint(tmp_path / "model", "mistral", sliding_window=None, **NARROW | TIED | sizes)
    edit_config(folder, ["sliding_window"], model_type="llama", architectures=["LlamaForCausalLM"])
    checks = gguf("verify", convert(folder)[0], "--source", folder, "--json").json["checks"]
    statuses = {check["name"]: check["status"] for check in checks}
    assert statuses["logits"] == statuses["llama-server's prompts"] == "passed"


@pytest.mark.parametrize(
    ("fields", "architecture"),
    [
        (THINK | {"residual_multiplier": 0.6, "logits_scaling": 1.5, "head_dim": 32}, "glm4"),
        (THINK | {"residual_multiplier": 0.6, "logits_scaling": 1.5, "use_post_norm": False}, "granite"),
        ({"use_post_norm": False, **TIED}, "granite"),
    ],
)
def test_hyperclovax_runs_as_in_transformers(fields, architecture, llama, tmp_path):
    folder = save_checkpoint(tmp_path / "model", "hyperclovax", **NARROW | fields)
    code = {"AutoModelForCausalLM": "modeling_hyperclovax.HyperCLOVAXForCausalLM"}
    expected = reference_logits(folder, IDS)
    published = {"auto_map": code, "rope_theta": fields.get("rope_theta", 10000), "rope_scaling": None}
    edit_config(folder, ["rope_parameters", "attention_multiplier"], **published)
    edit_config(folder, **fields)
    file, _ = convert(folder)
    assert metadata_of(file)["general.architecture"] == architecture
    assert_runs_as(expected, file, llama)


def test_a_multiplier_that_would_reach_a_tied_head_is_refused(gguf, tmp_path):
    write_json(tmp_path / "model" / "config.json", DECODER | THINK | TIED | {"model_type": "hyperclovax"})
    assert gguf("convert", "model", status=1).failed_with("config.json", "embedding_multiplier")
