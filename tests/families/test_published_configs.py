"""Published configs at their real sizes, with zeros for the weights that transformers builds from them."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers

import ggufkit
from fixtures.checkpoints import edit_config, reference_logits
from fixtures.comparison import IDS, NARROW, assert_runs_as, convert
from fixtures.families import declared, exaone, gemma, ministral, qwen, qwen3_5
from fixtures.published import save_shrunk
from fixtures.real_shapes import save_sparse
from fixtures.shapes import save_zeros
from fixtures.tokenizers import write_json
from ggufkit.convert.custom_code import check_custom_code
from ggufkit.convert.options import ConvertOptions
from ggufkit.convert.text import open_text_model
from ggufkit.families import family_of_config
from ggufkit.format.metadata import ValueType, string
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.checkpoint import read_checkpoint
from ggufkit.sources.config import Config
from ggufkit.sources.location import Repository

REAL_CONFIGS, WARNED_OF = declared("REAL_CONFIGS"), declared("WARNED_OF")
TOKENS = "tokenizer.ggml.tokens"


def save_weightless(folder, fields):
    write_json(folder / "config.json", fields)
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    with torch.device("meta"):
        model = getattr(transformers, fields["architectures"][0])(config)
    tensors = {name: x for name, x in model.state_dict().items() if name not in model.all_tied_weights_keys}
    if fields.get("tie_word_embeddings") is False and (head := model.get_output_embeddings()):
        tensors["lm_head.weight"] = head.weight  # transformers 5 ties every T5
    return save_zeros(folder, tensors)


@pytest.fixture
def no_vocabulary(monkeypatch):
    """Padding a tiny one to the real size, and loading that, would take most of the time."""

    def only_its_size(folder, rows, **options):
        tokens = SimpleNamespace(item_type=ValueType.STRING, data=range(rows))
        return {"tokenizer.ggml.model": string("none"), TOKENS: tokens}

    monkeypatch.setattr("ggufkit.convert.text.vocabulary_metadata", only_its_size)


@pytest.mark.slow
@pytest.mark.parametrize("name", REAL_CONFIGS)
def test_it_converts_to_a_file_that_llama_cpp_loads(name, no_vocabulary, llama, tmp_path):
    events = []
    checkpoint = read_checkpoint(Repository(save_weightless(tmp_path, REAL_CONFIGS[name]), Reporter()))
    model = open_text_model(checkpoint, ConvertOptions(), Reporter(events.append))
    warnings = [event.text for event in events if isinstance(event, ggufkit.Note) and event.warning]
    expected = WARNED_OF.get(name, [])
    assert len(warnings) == len(expected) and all(map(str.__contains__, warnings, expected)), warnings
    del model.metadata[TOKENS]
    file = save_sparse(tmp_path / "m.gguf", model, "Q8_0")
    llama.log("llama-fit-params", "-m", file, "-c", 512, "-fitp", "on", "-v", until="graph splits")


@pytest.mark.parametrize("name", REAL_CONFIGS)
def test_its_fields_do_not_count_as_those_of_custom_code(name):
    """Fine-tunes often add an auto_map, and change nothing else."""
    whole = Config(Path("config.json"), REAL_CONFIGS[name] | {"auto_map": {"AutoModel": "own.Model"}})
    family, text = family_of_config(whole)
    events = []
    check_custom_code(whole, text, family, True, Reporter(events.append))
    assert "no settings beyond" in events[0].text


# What no case of the common suite has. EXAONE's sliding layers need its real depth.
SHRUNK = {
    "devstral-123b": (ministral.DEVSTRAL, {"original_context": 32, "max_position_embeddings": 32 * 64}),
    "gemma3-1b": (gemma.GEMMA3_1B, {"num_hidden_layers": 6, "sliding_window": 24}),
    "exaone4-32b": (exaone.LARGE, {"num_hidden_layers": 64, "head_dim": 16, "sliding_window": 24}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SHRUNK)
def test_a_narrow_one_runs_as_in_transformers(name, llama, tmp_path):
    published, sizes = SHRUNK[name]
    folder = save_shrunk(tmp_path / "model", published, **NARROW | sizes)
    assert_runs_as(reference_logits(folder, IDS), convert(folder)[0], llama)


def test_the_advised_attention_factor_ends_the_warning_and_is_applied(llama, tmp_path):
    folder = save_shrunk(tmp_path / "model", qwen.R1_QWEN3, **NARROW)
    before = reference_logits(folder, IDS)
    edit_config(folder, rope_scaling=qwen.R1_QWEN3["rope_scaling"] | {"attention_factor": 1})
    file, said = convert(folder)
    assert "attn_factor" not in said and "Ollama" not in said
    after = reference_logits(folder, IDS)
    assert abs(after - before).max() > 0.1
    assert_runs_as(after, file, llama)


def test_another_output_gate_than_qwen3_6s_is_refused(gguf, tmp_path):
    write_json(tmp_path / "model/config.json", qwen3_5.QWEN3_6 | {"output_gate_type": "sigmoid"})
    assert gguf("convert", tmp_path / "model", status=1).failed_with("'sigmoid'")
