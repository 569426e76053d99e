"""`--device`, on a simulated GPU."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from gguf import quants

import ggufkit
from fixtures.checkpoints import mean_divergence
from fixtures.families import all_cases
from fixtures.readers import imatrix_difference
from fixtures.simulated_gpu import unimplemented
from ggufkit.engine import weights
from ggufkit.engine.attention import attention
from ggufkit.engine.device import CPU, Gpu, Resident
from ggufkit.engine.generation import generate
from ggufkit.engine.machine import Machine
from ggufkit.engine.runner import Runner
from ggufkit.engine.selection import open_device
from ggufkit.families import network_of
from ggufkit.format.model import TensorType
from ggufkit.format.reader import read_model
from ggufkit.quantize.codecs.registry import BLOCK_CODECS
from ggufkit.quantize.gptq.factors import Grouping, factorise_columns, factorise_rows
from ggufkit.quantize.gptq.rounding import round_matrix
from ggufkit.runtime.group import Group, using
from ggufkit.runtime.progress import Reporter

SHORT = ("-c", 64, "--chunks", 4, "-t", 2)
BEST = ("Q4_0", "--effort", "best", "-t", 2)
ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"


@pytest.mark.slow
def test_a_gpu_gives_the_imatrix_of_the_cpu(gguf, tiny_gguf, insert_gpu):
    gpu = insert_gpu()
    assert "a simulated GPU" in gguf("imatrix", tiny_gguf, "-o", "gpu.gguf", "--process-output", *SHORT).err
    gguf("imatrix", tiny_gguf, "-o", "cpu.gguf", "--device", "cpu", "--process-output", *SHORT)
    assert imatrix_difference("gpu.gguf", "cpu.gguf") < 1e-4
    assert gpu.peak > 0


@pytest.mark.slow
def test_best_effort_on_a_gpu_loses_what_it_does_on_the_cpu(gguf, llama, tiny_gguf, insert_gpu):
    insert_gpu()
    for device in ("cuda", "cpu"):
        gguf("quantize", tiny_gguf, *BEST, *SHORT, "-o", f"{device}.gguf", "--device", device)
    ids, logits = list(range(4, 200)), []
    for file in (tiny_gguf, "cuda.gguf", "cpu.gguf"):
        with llama.load(file) as model:
            logits.append(model.logits(ids))
    assert mean_divergence(logits[0], logits[1]) == pytest.approx(
        mean_divergence(logits[0], logits[2]), rel=0.3
    )


@pytest.mark.slow
def test_a_gpu_factorises_solves_and_feeds_errors_back_with_or_without_room(insert_gpu, monkeypatch):
    monkeypatch.setattr("ggufkit.quantize.gptq.columns._GPU_SPAN", 256)
    monkeypatch.setattr("ggufkit.quantize.gptq.rounding._YAQA_BATCHES", 2)
    random, (rows, width) = np.random.default_rng(0), (96, 768)

    def hessian(size):
        x = random.standard_normal((size // 8, size), np.float32)
        return x.T @ x / 16 + np.eye(size, dtype=np.float32)

    weights, inputs, outputs = (
        random.standard_normal((rows, width), np.float32),
        hessian(width),
        hessian(rows),
    )

    def run(device):
        columns = factorise_columns(inputs, 1 << 20, Grouping.of(BLOCK_CODECS[TensorType.Q4_0]), device)
        with ThreadPoolExecutor(1) as pool:
            by_rows = factorise_rows(outputs, 1 << 20, device)
            data = round_matrix(weights, BLOCK_CODECS[TensorType.Q4_0], columns, by_rows, pool, 1).data
        return columns.solve(weights), quants.dequantize(data, TensorType.Q4_0) - weights

    gpu = insert_gpu()
    (solved, errors), (expected, cpus) = run(open_device("cuda", Reporter())), run(CPU)
    np.testing.assert_allclose(solved, expected, atol=1e-4 * np.abs(expected).max())
    losses = [np.trace(outputs @ each @ inputs @ each.T) for each in (errors, cpus)]
    assert losses[0] == pytest.approx(losses[1], rel=0.01)
    assert {"linalg_cholesky_ex", "linalg_solve_triangular", "mm"} <= {event.name for event in gpu.log}
    tight, events = insert_gpu(0.99 * gpu.peak), []
    assert np.array_equal(run(open_device("cuda", Reporter(events.append)))[1], errors)
    assert tight.failures and "Hessians are offloaded" in events[0].text


@pytest.mark.slow
def test_best_effort_moves_no_activations_through_the_layers(gguf, tiny_gguf, insert_gpu, monkeypatch):
    """More text for GPTQ adds only its embeddings."""
    monkeypatch.setattr("ggufkit.quantize.sensitivity._TOKENS", 1024)
    moved = []
    for chunks in (4, 7):
        gpu = insert_gpu(memory=1)
        gguf("quantize", tiny_gguf, *BEST, "--chunks", chunks, "-o", f"{chunks}.gguf")
        moved.append(sum(event.nbytes for event in gpu.transfers))
    embeddings = 4 * 256 * 512 * 3
    assert (
        2 * embeddings <= moved[1] - moved[0] < 2.1 * embeddings
    )  # of the reference and the quantized model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "job", "offloaded"),
    [
        ("llama-plain", ggufkit.compute_imatrix, "weights"),
        ("mixtral-plain", ggufkit.compute_imatrix, "weights"),
        ("llama-plain", partial(ggufkit.quantize_model, file_type="Q4_0", effort="best"), "Hessians"),
    ],
    ids=["imatrix", "imatrix of experts", "best effort"],
)
def test_running_out_of_memory_changes_no_byte(tmp_path, insert_gpu, case, job, offloaded):
    checkpoint, text = (
        all_cases()[case](tmp_path / "checkpoint"),
        ggufkit.Calibration(chunk_size=128, chunks=12),
    )
    options = {"calibration" if job is ggufkit.compute_imatrix else "calibrate": text, "force": True}

    def run(capacity):
        gpu, events = insert_gpu(capacity, memory=1 << 25), []
        path = job(checkpoint, output=tmp_path / "out.gguf", on_event=events.append, **options).path
        return gpu.peak, path.read_bytes(), [e.text for e in events if "offloaded" in getattr(e, "text", "")]

    capacity, expected, notes = run(math.inf)
    assert not notes
    while not any(offloaded in note for note in notes):
        _, written, notes = run(capacity := 0.87 * capacity)
        assert written == expected and "activations are offloaded" in notes[0]


def test_threads_share_a_gpu_until_its_memory_runs_out(insert_gpu):
    gpu, both = insert_gpu(3000), threading.Barrier(2, timeout=60)
    device = open_device("cuda", Reporter())

    def work(size):
        x = torch.ones(size, device=gpu.device)
        return x.sum().item()

    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(device.concurrently, [both.wait] * 2)) == {0, 1}
        device.retrying(lambda: work(1000 if device.keeps(Resident.ACTIVATIONS) else 1))
        assert set(pool.map(device.concurrently, [partial(work, 500)] * 100)) == {500}
    assert gpu.failures == 1


@pytest.mark.parametrize(
    ("bits", "kind", "in_tf32"),
    [(32, torch.float32, False), (16, torch.float32, True), (8, torch.bfloat16, False)],
)
def test_a_recent_gpu_multiplies_as_precisely_as_the_pass_needs(
    tiny_llama, tmp_path, insert_gpu, monkeypatch, bits, kind, in_tf32
):
    def noted(operator, x, weight):
        seen.add((weight.dtype, torch.backends.cuda.matmul.allow_tf32))
        return operator(x, weight)

    file, seen = ggufkit.convert_model(tiny_llama, tmp_path, outtype="bf16").path, set()
    gpu = insert_gpu(faults={"mm": noted})
    monkeypatch.setattr(Gpu, "_is_ampere_or_later", True)
    monkeypatch.setattr("ggufkit.engine.device._SMALL_MATRIX", 0)
    Runner(network_of(read_model(file)), Machine(1, open_device("cuda", Reporter())), bits).outputs([[4, 5]])
    assert seen == {(kind, in_tf32)} and not torch.backends.cuda.matmul.allow_tf32
    assert sum(event.nbytes for event in gpu.transfers) < file.stat().st_size  # widened there


def test_a_gpu_in_main_memory_keeps_to_the_room_for_weights(tmp_path, insert_gpu):
    checkpoint = all_cases()["mixtral-plain"](tmp_path / "checkpoint")
    network = network_of(read_model(ggufkit.convert_model(checkpoint, tmp_path, outtype="f32").path))
    peaks, outputs = [], []
    for room in (math.inf, 1):
        gpu = insert_gpu(memory=0)
        machine = Machine(1, open_device("cuda", Reporter()), weight_room=room)
        outputs += Runner(network, machine).outputs([list(range(16))])
        peaks.append(gpu.peak)
    matrix = 4 * 256 * 512
    assert peaks[1] < 2 * matrix < peaks[0] / 4 and (outputs[0] == outputs[1]).all()


def test_a_backward_pass_holds_the_attention_scores_of_one_head(insert_gpu):
    gpu, (tokens, heads) = insert_gpu(), (256, 16)
    q, k, v = (torch.randn(1, tokens, heads, 4).to(gpu.device).requires_grad_() for _ in "qkv")
    attention(q, k, v, 1.0, None, causal=True).sum().backward()
    assert 4 * tokens**2 < gpu.peak < 4 * tokens**2 * heads / 2


def test_a_gpu_too_small_for_one_matrix_is_an_error(gguf, tiny_gguf, insert_gpu):
    insert_gpu(100_000)
    assert gguf("imatrix", tiny_gguf, *SHORT, status=1).failed_with("too little free memory", "--device cpu")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "seconds"), [("Measuring sensitivities", 0), ("Running GPTQ", 0), ("Running GPTQ", 300)]
)
def test_an_interrupted_run_gives_the_bytes_of_a_whole_one(
    tiny_gguf, tmp_path, insert_gpu, monkeypatch, task, seconds
):
    """Whether or not the activations on the GPU were due to be saved."""

    def stop(event):
        if getattr(event, "task", "") == task and event.done >= event.total / 2:
            raise KeyboardInterrupt

    insert_gpu()
    monkeypatch.setattr("ggufkit.engine.activations._SECONDS_BETWEEN_SAVES", seconds)
    options = {"effort": "best", "calibrate": ggufkit.Calibration(chunk_size=64, chunks=2), "threads": 2}
    whole, events = ggufkit.quantize_model(tiny_gguf, "Q4_0", tmp_path / "whole.gguf", **options), []
    with pytest.raises(KeyboardInterrupt):
        ggufkit.quantize_model(tiny_gguf, "Q4_0", tmp_path / "resumed.gguf", on_event=stop, **options)
    resumed = ggufkit.quantize_model(
        tiny_gguf, "Q4_0", tmp_path / "resumed.gguf", on_event=events.append, **options
    )
    assert resumed.path.read_bytes() == whole.path.read_bytes()
    assert any("Resuming" in getattr(event, "text", "") for event in events)


def test_the_next_layer_is_read_meanwhile_and_nothing_twice(gguf, tiny_gguf, insert_gpu, monkeypatch):
    loads, load = [], weights.load

    def noted(tensor, *kind):
        loads.append((tensor.name, threading.current_thread() is not threading.main_thread()))
        return load(tensor, *kind)

    monkeypatch.setattr(weights, "load", noted)
    insert_gpu()
    gguf("imatrix", tiny_gguf, *SHORT)
    assert len(dict(loads)) == len(loads)
    assert dict(loads)["blk.1.attn_q.weight"] and dict(loads)["blk.1.ffn_down.weight"]


def test_all_threads_decode_a_matrix_for_a_gpu(gguf, tiny_gguf, insert_gpu, monkeypatch):
    file, threads, decode = ggufkit.quantize_model(tiny_gguf, "Q4_0", "q.gguf").path, set(), weights.decode
    both = threading.Barrier(2, timeout=60)

    def in_pairs(*stored):
        threads.add(both.wait())
        return decode(*stored)

    insert_gpu()
    model, name = read_model(file), "blk.0.ffn_up.weight"
    monkeypatch.setattr(weights, "_PIECE_WEIGHTS", 1 << 13)
    monkeypatch.setattr(weights, "decode", in_pairs)
    matrix = weights.Weights(network_of(model), open_device("auto", Reporter()), threads=2).matrix(name)
    tensor = model.tensors[name]
    assert len(threads) == 2
    np.testing.assert_array_equal(
        matrix.cpu(), quants.dequantize(tensor.read(0, tensor.row_count), tensor.type)
    )


def test_evaluation_on_a_gpu(tiny_gguf, tmp_path, insert_gpu):
    file, gpu = ggufkit.quantize_model(tiny_gguf, "Q4_0", tmp_path).path, insert_gpu()
    on_gpu, on_cpu = (
        ggufkit.evaluate_files([file], tiny_gguf, chunks=2, chunk_size=64, device=name).files[0].divergence
        for name in ("auto", "cpu")
    )
    assert gpu.peak and on_gpu == pytest.approx(on_cpu, rel=1e-3)


def test_generation_on_a_gpu_and_in_little_memory_stops_where_the_cpu_does(tiny_gguf, insert_gpu):
    network, prompts = network_of(read_model(tiny_gguf)), [[5, 6, 7, 8], [9]]
    first, second = generate(network, prompts, Machine(1), 8)
    stop = next(token for token in first[2:] if token not in (*first[:2], *second))
    insert_gpu()
    for machine in (Machine(1, weight_room=0), Machine(1, open_device("cuda", Reporter()))):
        assert generate(network, prompts, machine, 8, [stop]) == [first[: first.index(stop) + 1], second]


def test_unknown_and_missing_devices_are_refused(gguf, tiny_gguf):
    assert gguf("imatrix", tiny_gguf, "--device", "tpu", status=2).failed_with("Unknown device 'tpu'")
    assert gguf("imatrix", tiny_gguf, "--device", "CUDA99", status=1).failed_with(
        "no device cuda:99", "--device cpu"
    )
    gguf("imatrix", "-m", tiny_gguf, "-dev", "none", *SHORT)


@pytest.mark.parametrize("float64", [True, False])
def test_a_gpu_that_agrees_with_the_cpu_is_used(insert_gpu, float64):
    insert_gpu(self_check=True, float64=float64)
    events, state = [], torch.get_rng_state()
    assert open_device("auto", Reporter(events.append)).name == "a simulated GPU"
    assert not events and torch.equal(state, torch.get_rng_state())


def ignoring_strides(operator, *tensors, **options):
    """Memory is read as if each row followed the one before."""
    read = (
        x.as_strided(x.shape, torch.empty(x.shape).stride()) if torch.is_tensor(x) else x for x in tensors
    )
    return operator(*read, **options)


def unsupported_type(*arguments):
    raise TypeError("Trying to convert ComplexFloat to the MPS backend, which does not support it.")


FAULTS = {
    "transposed weights": {"mm": ignoring_strides},
    "transposed heads": {ATTENTION: ignoring_strides},
    "mask ignored": {
        ATTENTION: lambda operator, *inputs, **options: operator(*inputs, scale=options["scale"])
    },
    "not a number": {"mm": lambda operator, *inputs: operator(*inputs) * torch.nan},
    "no complex numbers": {"view_as_complex": unimplemented},
    "an old macOS": {"view_as_complex": unsupported_type},
    "wrong gate": {"sigmoid_backward": lambda operator, gradient, y: gradient},
    "no triangular solve": {"linalg_solve_triangular": unimplemented},
    "no Cholesky factorisation": {"linalg_cholesky_ex": unimplemented},
    "wrong gradient": {"gelu_backward": lambda operator, gradient, x, **options: gradient},
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_gpu_is_passed_over_unless_it_was_named(insert_gpu, fault):
    insert_gpu(self_check=True, faults=FAULTS[fault])
    events = []
    assert open_device("auto", Reporter(events.append)) is CPU
    assert ["failed its self-check" in event.text for event in events] == [True]
    with pytest.raises(ggufkit.GgufkitError, match="--device cpu"):
        open_device("cuda", Reporter())


def test_a_rank_does_not_fall_back_to_its_cpu_unseen(insert_gpu):
    insert_gpu(self_check=True, faults=FAULTS["transposed heads"])
    group = Group()
    group.size = 2
    with using(group), pytest.raises(ggufkit.GgufkitError, match="--device cpu"):
        open_device("auto", Reporter())


@pytest.mark.slow
def test_a_gpu_that_misreads_strides_gives_the_imatrix_of_the_cpu(gguf, tiny_gguf, insert_gpu):
    insert_gpu(self_check=True, faults=FAULTS["transposed heads"])
    assert "The CPU is used" in gguf("imatrix", tiny_gguf, "-o", "auto.gguf", *SHORT).err
    gguf("imatrix", tiny_gguf, "-o", "cpu.gguf", "--device", "cpu", *SHORT)
    assert Path("auto.gguf").read_bytes() == Path("cpu.gguf").read_bytes()


def test_torch_is_never_given_grouped_heads(insert_gpu, monkeypatch):
    """On MPS some versions would end the process, which no self-check survives."""
    insert_gpu(self_check=True)
    heads, fused = set(), torch.nn.functional.scaled_dot_product_attention

    def noted(q, k, v, *mask, **options):
        heads.add((q.shape[1], k.shape[1], v.shape[1]))
        return fused(q, k, v, *mask, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", noted)
    assert open_device("cuda", Reporter()) is not CPU and heads == {(4, 4, 4)}
