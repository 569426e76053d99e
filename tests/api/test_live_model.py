"""Models in memory, as a training script has them."""

import os
import random
import signal
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

import numpy as np
import peft
import pytest
import torch
import transformers
from threadpoolctl import threadpool_info

import ggufkit
from fixtures.checkpoints import mean_divergence, save_checkpoint
from fixtures.readers import bytes_of, metadata_of
from ggufkit.corpus.shipped import calibration_text

PASSAGES = calibration_text()[:2000].split("\n\n")
IDS = list(range(5, 45))


def load(folder):
    return (
        transformers.AutoModelForCausalLM.from_pretrained(folder),
        transformers.AutoTokenizer.from_pretrained(folder),
    )


@pytest.fixture
def work(tmp_path, monkeypatch):
    """The temporary folder, which must end empty."""
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    yield folder
    assert not list(folder.glob(".ggufkit*"))


@pytest.mark.slow
def test_it_gives_the_saved_models_file_and_strings_give_their_texts(tiny_llama, tmp_path, work):
    model, tokenizer = load(tiny_llama)
    (text := tmp_path / "text.txt").write_text("\n\n".join(PASSAGES), encoding="utf-8")
    strings, files = ggufkit.Calibration(strings=iter(PASSAGES)), ggufkit.Calibration(files=[text])
    live = ggufkit.quantize_model(
        torch.nn.DataParallel(model), "Q4_K_M", tmp_path, calibrate=strings, tokenizer=tokenizer
    )
    saved = ggufkit.quantize_model(tiny_llama, "Q4_K_M", tmp_path / "saved.gguf", calibrate=files)
    assert live.path.name == "Tiny-1M-finetune-Q4_K_M.gguf"
    assert bytes_of(live.path) == bytes_of(saved.path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "tied", "options"),
    [
        ("default", False, {"modules_to_save": ["lm_head"], "use_dora": True}),
        ("second", True, {"target_modules": "all-linear"}),
    ],
)
def test_a_peft_model_runs_in_llama_cpp_as_it_does_in_memory(llama, tmp_path, work, name, tied, options):
    base, tokenizer = load(save_checkpoint(tmp_path / "base", tie_word_embeddings=tied))
    model = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False, **options), adapter_name=name)
    with torch.no_grad():
        for parameter in model.parameters():  # the base in memory is no longer the one on disk
            parameter.add_(0.02 * torch.randn_like(parameter))
        expected = model.eval()(torch.tensor([IDS])).logits[0].numpy()
    made = ggufkit.convert_model(model, tmp_path, outtype="f32", tokenizer=tokenizer)
    with llama.load(made.path) as loaded:
        assert mean_divergence(expected, loaded.logits(IDS)) < 1e-5
    assert os.fsencode(tmp_path) not in made.path.read_bytes()
    model.merge_adapter()
    with pytest.raises(ggufkit.GgufkitError, match="not merged"):
        ggufkit.convert_model(model, tmp_path / "merged.gguf", tokenizer=tokenizer)


@pytest.mark.parametrize("adapted", [False, True])
def test_it_keeps_the_licence_of_what_it_was_loaded_from(own_llama, tmp_path, work, adapted):
    (own_llama / "README.md").write_text("---\nlicense: apache-2.0\ndatasets: [owner/pretraining]\n---\n")
    model, tokenizer = load(own_llama)
    model = peft.get_peft_model(model, peft.LoraConfig()) if adapted else model
    keys = metadata_of(ggufkit.convert_model(model, tmp_path, tokenizer=tokenizer).path)
    assert (keys["general.name"], keys["general.license"]) == ("Tiny-1M-finetune", "apache-2.0")
    assert keys["general.base_model.0.name"] == "Tiny-1M" and "general.dataset.count" not in keys


def state_of(model):
    return (
        {name: values.float().numpy().tobytes() for name, values in model.state_dict().items()},
        [(parameter.dtype, parameter.requires_grad, parameter.grad) for parameter in model.parameters()],
        (model.training, torch.is_grad_enabled(), torch.get_default_dtype(), np.geterr(), dict(os.environ)),
        (torch.get_num_threads(), [pool["num_threads"] for pool in threadpool_info()]),
        (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
    )


@pytest.mark.slow
def test_the_callers_state_stays_and_nothing_is_printed(tiny_llama, tmp_path, work, capfd, small_samples):
    base, tokenizer = load(tiny_llama)
    model = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False)).train()
    live, text = (
        {"tokenizer": tokenizer, "threads": 3},
        ggufkit.Calibration(strings=PASSAGES, chunks=2, chunk_size=64, only_my_text=True),
    )
    before = state_of(model)
    capfd.readouterr()
    made = ggufkit.quantize_model(model, output=tmp_path, effort="best", target_bpw=5, calibrate=text, **live)
    assert ggufkit.compute_imatrix(model, tmp_path, calibration=text, **live).datasets == ("strings",)
    assert ggufkit.evaluate_files([made.path], model, strings=PASSAGES, **live).files[0].finite
    assert ggufkit.verify_file(made.path, source=model, **live).passed
    assert len(ggufkit.quantize_many(model, ["Q4_0", "Q8_0"], tmp_path / "set", **live).files) == 2
    assert state_of(model) == before
    assert capfd.readouterr() == ("", "")


@contextmanager
def default_type(kind):
    torch.set_default_dtype(kind)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def results_of_every_pass(checkpoint, output):
    text = ggufkit.Calibration(strings=PASSAGES, chunks=2, chunk_size=64, only_my_text=True)
    with patch("ggufkit.quantize.plan.costs._SAMPLE_WEIGHTS", 1 << 13):  # for speed, as `small_samples` does
        made = ggufkit.quantize_model(checkpoint, output=output, effort="best", target_bpw=5, calibrate=text)
    score = ggufkit.evaluate_files([made.path], checkpoint, strings=PASSAGES, chunks=1).files[0]
    return bytes_of(made.path), score.divergence, ggufkit.verify_file(made.path, source=checkpoint).passed


@pytest.fixture(scope="module")
def plain_results(tiny_llama, tmp_path_factory):
    return results_of_every_pass(tiny_llama, tmp_path_factory.mktemp("plain") / "plain.gguf")


@pytest.mark.slow
@pytest.mark.parametrize(
    "contexts",
    [
        (torch.no_grad, partial(torch.autocast, "cpu"), partial(torch.device, "meta")),  # as a GPU would be
        (torch.inference_mode, partial(default_type, torch.bfloat16)),
    ],
    ids=["no_grad, autocast, default device", "inference_mode, default type"],
)
def test_the_callers_torch_mode_changes_no_result(tiny_llama, plain_results, tmp_path, contexts):
    def modes():
        made = torch.ones(2, 2, requires_grad=True) @ torch.ones(2, 2)
        return made.dtype, made.device, made.requires_grad, made.is_inference()

    with ExitStack() as entered:
        for context in contexts:
            entered.enter_context(context())
        before = modes()
        assert results_of_every_pass(tiny_llama, tmp_path / "in-mode.gguf") == plain_results
        assert modes() == before


def test_wrong_arguments_are_named(tiny_llama, tmp_path):
    model, tokenizer = load(tiny_llama)
    for given, options, cause in (
        (model, {}, "needs its tokenizer"),
        (model.state_dict(), {"tokenizer": tokenizer}, "not OrderedDict"),
        (tiny_llama, {"tokenizer": tokenizer}, "not with a path"),
    ):
        with pytest.raises(ggufkit.GgufkitError, match=cause):
            ggufkit.convert_model(given, tmp_path, **options)
    for strings in ("one string", 5):
        with pytest.raises(ggufkit.GgufkitError, match="strings"):
            ggufkit.Calibration(strings=strings)
