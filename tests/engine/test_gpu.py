"""A real GPU, against the CPU and transformers. Without one, all of these skip."""

import math
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers

import ggufkit
from fixtures.checkpoints import cosines, load_reference, run_reference, save_checkpoint
from fixtures.families import all_cases
from fixtures.ranks import launch
from fixtures.readers import bytes_of, imatrix_difference
from ggufkit.engine.generation import generate
from ggufkit.engine.machine import Machine
from ggufkit.engine.runner import Runner
from ggufkit.engine.selection import open_device
from ggufkit.families import network_of
from ggufkit.format.reader import read_model
from ggufkit.runtime.progress import Reporter

HAS_CUDA = torch.cuda.is_available()
pytestmark = pytest.mark.skipif(
    not HAS_CUDA and not torch.backends.mps.is_available(), reason="torch finds no GPU"
)
needs_cuda = pytest.mark.skipif(not HAS_CUDA, reason="torch finds no CUDA GPU")

CASES = all_cases()
TEXT = ggufkit.Calibration(chunk_size=128, chunks=8)
IDS = np.random.default_rng(0).integers(4, 250, 128).tolist()
SMALL_MATRIX = "ggufkit.engine.device._SMALL_MATRIX"  # up to which matrices stay in float32
BEST = {"effort": "best", "target_bpw": 5, "calibrate": TEXT, "threads": 2}


@pytest.fixture(scope="module", params=CASES)
def converted(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    checkpoint = CASES[request.param](folder / "checkpoint")
    return checkpoint, ggufkit.convert_model(checkpoint, folder / "f32.gguf", outtype="f32")


def outputs(path, device):
    return Runner(network_of(read_model(path)), Machine(1, open_device(device, Reporter()))).outputs([IDS])[0]


def test_the_forward_pass_matches_transformers(converted):
    checkpoint, file = converted
    if file.purpose == "embedding":  # pooled, which the test of every family holds the CPU to
        assert cosines(outputs(file.path, "cpu"), outputs(file.path, "auto")) > 0.99999
    else:
        expected = run_reference(load_reference(checkpoint, file.purpose), IDS)
        np.testing.assert_allclose(outputs(file.path, "auto"), expected, atol=1e-3 * expected.std())


def test_generation_is_the_cpus(converted):
    if converted[1].purpose != "embedding":
        network, prompts = network_of(read_model(converted[1].path)), [IDS[:70], IDS[:3]]
        on_gpu = generate(network, prompts, Machine(1, open_device("auto", Reporter())), 8)
        assert on_gpu == generate(network, prompts, Machine(1), 8)


def test_the_imatrix_is_the_cpus(converted, tmp_path, monkeypatch):
    monkeypatch.setattr(SMALL_MATRIX, math.inf)
    on_gpu, on_cpu = (
        ggufkit.compute_imatrix(converted[1].path, tmp_path / f"{name}.gguf", calibration=TEXT, device=name)
        for name in ("auto", "cpu")
    )
    assert imatrix_difference(on_gpu.path, on_cpu.path) < 1e-3


def test_an_imatrix_in_tf32_is_close_to_float32(tiny_gguf, tmp_path, monkeypatch):
    exact = ggufkit.compute_imatrix(tiny_gguf, tmp_path / "cpu.gguf", calibration=TEXT, device="cpu")
    monkeypatch.setattr(SMALL_MATRIX, 0)
    on_gpu = ggufkit.compute_imatrix(tiny_gguf, tmp_path / "gpu.gguf", calibration=TEXT)
    assert imatrix_difference(on_gpu.path, exact.path) < 2e-3  # bfloat16 gives over twice that


def test_best_effort_loses_what_it_does_on_the_cpu(converted, tmp_path, monkeypatch):
    source = converted[1].path
    size = ggufkit.quantize_model(source, "Q4_K_M", tmp_path, dry_run=True).size
    options = BEST | {"target_bpw": None, "target_size": size}

    def results(path):  # of several chunks, since an embedding model gives one row for each
        return Runner(network_of(read_model(path)), Machine(1)).outputs(np.reshape(IDS, (8, -1)).tolist())

    def error(device):
        file = ggufkit.quantize_model(source, output=tmp_path / f"{device}.gguf", device=device, **options)
        return np.square(np.subtract(results(file.path), expected)).mean()

    expected = results(source)
    on_cpu = error("cpu")
    monkeypatch.setattr(SMALL_MATRIX, 0)
    assert error("auto") < 1.5 * on_cpu


def test_evaluation_is_the_cpus(tiny_gguf, tmp_path):
    file = ggufkit.quantize_model(tiny_gguf, "Q4_0", tmp_path).path
    on_gpu, on_cpu = (
        ggufkit.evaluate_files([file], tiny_gguf, chunks=2, device=name).files[0].divergence
        for name in ("auto", "cpu")
    )
    assert on_gpu == pytest.approx(on_cpu, rel=1e-3)


@pytest.mark.slow
def test_an_interrupted_run_gives_the_bytes_of_a_whole_one(tiny_gguf, tmp_path):
    def stop(event):
        if getattr(event, "task", "") == "Running GPTQ" and event.done >= event.total / 2:
            raise KeyboardInterrupt

    whole = ggufkit.quantize_model(tiny_gguf, output=tmp_path / "whole.gguf", **BEST)
    with pytest.raises(KeyboardInterrupt):
        ggufkit.quantize_model(tiny_gguf, output=tmp_path / "resumed.gguf", on_event=stop, **BEST)
    resumed = ggufkit.quantize_model(tiny_gguf, output=tmp_path / "resumed.gguf", **BEST)
    assert resumed.path.read_bytes() == whole.path.read_bytes()


@pytest.mark.slow
@needs_cuda
def test_two_ranks_give_the_imatrix_of_one(gguf, tiny_gguf, tmp_path):
    """Through NCCL, if each has a GPU."""
    command = "imatrix", tiny_gguf, "-c", 128, "--chunks", 8, "--device", "cuda", "-o", "imatrix.gguf"
    first, second = launch(tmp_path, [[command]] * 2)
    assert first.status == second.status == 0, first.err + second.err
    gguf(*command)
    assert imatrix_difference(first.folder / "imatrix.gguf", "imatrix.gguf") < 1e-4


@pytest.fixture
def leave_free():
    """Caps what torch's allocator takes from the GPU in this process."""

    def cap(size):
        torch.cuda.empty_cache()
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + size) / total)

    yield cap
    torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.slow
@needs_cuda
def test_running_out_of_memory_changes_no_byte(gguf, tmp_path, leave_free):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16}  # matrices of 67 MB
    checkpoint = save_checkpoint(tmp_path / "wide", dtype="bfloat16", **sizes)
    command = "imatrix", checkpoint, "-c", 64, "--chunks", 4, "-t", 2
    gguf(*command, "-o", "roomy.gguf")
    leave_free(200e6)
    done = gguf(*command, "-o", "tight.gguf")
    assert "weights are offloaded" in done.err, done.err
    assert Path("tight.gguf").read_bytes() == Path("roomy.gguf").read_bytes()
    leave_free(20e6)
    assert gguf(*command, "-o", "none.gguf", status=1).failed_with("too little free memory", "--device cpu")


@needs_cuda
def test_a_model_on_the_gpu_stays_there_and_gives_the_same_file(tiny_llama, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny_llama)
    model = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False))
    live = {"tokenizer": transformers.AutoTokenizer.from_pretrained(tiny_llama)}
    from_cpu = ggufkit.quantize_model(model, output=tmp_path / "cpu.gguf", **live, **BEST)
    model.cuda()
    with torch.device("cuda"), torch.autocast("cuda"):
        from_gpu = ggufkit.quantize_model(model, output=tmp_path / "gpu.gguf", **live, **BEST)
        assert ggufkit.verify_file(from_gpu.path, source=model, **live).passed
    assert bytes_of(from_gpu.path) == bytes_of(from_cpu.path)
    assert all(parameter.is_cuda for parameter in model.parameters())
