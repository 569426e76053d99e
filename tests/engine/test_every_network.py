"""The engine on every family: its declarations, batches, generation, and a simulated GPU."""

from collections import defaultdict

import numpy as np
import pytest
import torch

import ggufkit
from fixtures.checkpoints import load_reference
from fixtures.families import all_cases
from ggufkit.engine import processor, runner
from ggufkit.engine.activations import HIDDEN
from ggufkit.engine.batch import Batch
from ggufkit.engine.device import CPU
from ggufkit.engine.generation import decode, generate, greedy
from ggufkit.engine.machine import Machine
from ggufkit.engine.matmuls import Matmuls
from ggufkit.engine.network import Role
from ggufkit.engine.ops import run_stage
from ggufkit.engine.runner import Runner
from ggufkit.engine.selection import open_device
from ggufkit.engine.weights import Weights
from ggufkit.families import network_of
from ggufkit.format.reader import read_model
from ggufkit.imatrix.collect import collect
from ggufkit.quantize.sensitivity import Measurements, measure_sensitivities
from ggufkit.runtime.progress import Reporter
from ggufkit.storage.store import Store

pytestmark = pytest.mark.slow

CASES = all_cases()
RANDOM = np.random.default_rng(0)
# The longest is beyond every case's sliding window, and a block of the delta rule.
CHUNKS = [RANDOM.integers(4, 250, length).tolist() for length in (70, 9, 41)]
QUIET = Reporter(lambda event: None)


@pytest.fixture(scope="module", params=CASES)
def case(request, converted_case):
    checkpoint, file = converted_case(request.param)
    return checkpoint, network_of(read_model(file))


@pytest.fixture
def network(case):
    return case[1]


def traced(network):
    """Each stage, with its input, its output and the input of each matrix, in their order of use."""
    batch, weights, before = Batch.of(CHUNKS[:1], network, CPU), Weights(network, CPU), {}
    for stage in [*network.stages, network.head]:
        inputs = {}
        matmuls = Matmuls(
            weights, lambda name, expert, x, tokens, seen=inputs: seen.setdefault(name, x.clone())
        )
        after = run_stage(stage, batch, before, matmuls)
        yield stage, before, after, inputs
        before = after


def test_steps_do_what_they_declare(network):
    weights = Weights(network, CPU)
    for stage, before, after, inputs in traced(network):
        inputs.pop("token_embd.weight", None)  # a tied head
        shared = defaultdict(set)
        for name, x in inputs.items():
            shared[x.numpy().tobytes()].add(name)
        assert set(map(frozenset, stage.groups)) == set(map(frozenset, shared.values()))

        # GPTQ takes the groups in their declared order, and never quantizes a router.
        used = [name for name in inputs if network.roles[name] is not Role.ROUTER]
        firsts = [min(map(used.index, names)) for group in stage.groups if (names := set(group) & set(used))]
        assert firsts == sorted(firsts)

        is_residual = False
        keeps_shape = stage.prefix and after[HIDDEN].shape[-1] == network.hparams.hidden_size
        if used and keeps_shape and network.roles[last := used[-1]] is not Role.EXPERTS:
            output, bias = inputs[last] @ weights.matrix(last).T, last.replace(".weight", ".bias")
            output += weights.get(bias) if bias in weights else 0
            output *= stage.hparams.residual_scale
            is_residual = torch.allclose(before[HIDDEN] + output, after[HIDDEN], atol=1e-4)
        assert stage.step.residual == is_residual, stage.groups


def test_roles_say_how_each_tensor_is_used(network, monkeypatch):
    uses = defaultdict(set)

    def spy(method):
        read = getattr(Weights, method)

        def noted(self, name, *more):
            uses[name].add("expert" if method == "matrix" and more[0] is not None else method)
            return read(self, name, *more)

        monkeypatch.setattr(Weights, method, noted)

    for method in ("get", "matrix", "rows"):
        spy(method)
    Runner(network, Machine(1)).outputs(CHUNKS[:1])

    allowed = defaultdict(
        lambda: {"get"},
        {Role.EXPERTS: {"expert"}, Role.PER_HEAD: {"expert"}, Role.EMBEDDING: {"get", "rows", "matrix"}},
    )
    allowed |= dict.fromkeys(
        (Role.ATTENTION, Role.FEED_FORWARD, Role.ROUTER, Role.HEAD), frozenset({"matrix"})
    )
    assert set(network.roles) == set(network.model.tensors)
    assert {name for name in network.roles if not uses[name]} <= {"rope_factors_long.weight"}
    assert all(uses[name] <= allowed[role] for name, role in network.roles.items())


def test_a_padded_batch_gives_what_each_chunk_does_alone(network):
    assert [len(batch) for batch in runner.make_batches(network, CHUNKS, Machine(1))] == [3]
    together = Runner(network, Machine(1)).outputs(CHUNKS)
    for chunk, output in zip(CHUNKS, together, strict=True):
        [alone] = Runner(network, Machine(1)).outputs([chunk])
        np.testing.assert_allclose(output, alone, atol=2e-4 * alone.std())

    whole = collect(network, CHUNKS, Machine(1), Store(), False, QUIET)
    parts = [collect(network, [chunk], Machine(1), Store(), False, QUIET) for chunk in CHUNKS]
    for name, entry in whole.items():
        sums = sum(part[name].sums for part in parts)
        np.testing.assert_allclose(entry.sums, sums, rtol=1e-4, atol=1e-6 * sums.mean())
        np.testing.assert_array_equal(entry.counts, sum(part[name].counts for part in parts))


def test_generation_with_a_cache_gives_the_logits_of_transformers(case):
    checkpoint, network = case
    if (purpose := network.model.purpose) == "embedding":
        with pytest.raises(ggufkit.GgufkitError, match="cannot generate"):
            generate(network, CHUNKS, Machine(1), 1)
        return
    logits, prompts = [], [CHUNKS[0][:60], CHUNKS[1][:2]]
    outputs = generate(network, prompts, Machine(1), 6, sample=lambda x: greedy(logits.append(x) or x))
    reference = load_reference(checkpoint, purpose)
    for index, (prompt, output) in enumerate(zip(prompts, outputs, strict=True)):
        inputs = {"input_ids": [prompt + output[:-1]]}
        if purpose == "encoder-decoder":
            start = reference.config.decoder_start_token_id
            inputs = {"input_ids": [prompt], "decoder_input_ids": [[start, *output[:-1]]]}
        with torch.no_grad():
            expected = reference(**{key: torch.tensor(ids) for key, ids in inputs.items()}, use_cache=False)
        expected = expected.logits[0, -6:]
        np.testing.assert_allclose(torch.stack(logits)[:, index], expected, atol=1e-3 * expected.std())
        assert output == expected.argmax(-1).tolist()

    # The cache holds what the layers declare, and no more.
    *_, (_, cache) = decode(network, prompts[:1], Machine(1), 2, greedy)
    tokens = 2 if purpose == "encoder-decoder" else 61
    declared = (stage.hparams for stage in network.layer_stages if stage.stack == network.head.stack)
    declared = {hparams.layer: hparams.cache for hparams in declared}
    for layer, kept in declared.items():
        held = sum(x.numel() for name, x in cache.items() if name.endswith(f".{layer}"))
        assert held == (1 + kept.has_values) * kept.kv_dim * min(kept.window or tokens, tokens) + kept.state


@pytest.mark.parametrize(
    ("case", "float64"),
    # MPS has no float64, which rope, the delta rule and the sums use elsewhere.
    [*((case, True) for case in CASES), ("llama-yarn", False), ("qwen3_5_moe_text-hybrid", False)],
    indirect=["case"],
)
def test_a_gpu_gives_the_statistics_of_the_cpu(network, insert_gpu, float64, monkeypatch):
    for ability in ("has_amx", "prefers_our_kernels"):  # so both use float32
        monkeypatch.setattr(processor, ability, lambda: False)
    insert_gpu(float64=float64)
    machine = Machine(1, open_device("cuda", QUIET))
    on_gpu, on_cpu = (
        measure_sensitivities(network, CHUNKS, used, Store(), QUIET, hessians=False, for_allocation=False)
        for used in (machine, Machine(1))
    )
    found, expected = Measurements(on_gpu).sensitivities, Measurements(on_cpu).sensitivities
    assert list(found) == list(expected)
    # Each step's input is kept in bfloat16, where a few values round the other way.
    for name, sums in found.items():
        for ours, theirs in ((sums.columns, expected[name].columns), (sums.squares, expected[name].squares)):
            assert np.abs(ours - theirs).sum() <= 0.01 * theirs.sum(), name


def test_nothing_is_transferred_between_the_operations_of_a_layer(network, insert_gpu, monkeypatch):
    gpu, spans = insert_gpu(memory=1), defaultdict(list)

    def logged(stage, *arguments):
        spans[stage.prefix].append(len(gpu.log))
        after = run_stage(stage, *arguments)
        spans[stage.prefix].append(len(gpu.log))
        return after

    monkeypatch.setattr(runner, "run_stage", logged)
    chunks, machine = [*CHUNKS, CHUNKS[0] * 2], Machine(1, open_device("cuda", QUIET))
    assert [len(batch) for batch in runner.make_batches(network, chunks, machine)] == [3, 1]
    found = collect(network, chunks, machine, Store(), False, QUIET)

    for prefix, hparams in network.layers.items():
        events = gpu.log[spans[prefix][0] : spans[prefix][-1]]
        assert any(event.name == "mm" for event in events)
        # The host needs each batch's count of tokens for each expert, to size their matmuls.
        routes = any(role is Role.EXPERTS for name, role in network.roles.items() if name.startswith(prefix))
        counts = [("download", 8 * hparams.experts)] * 2 if routes else []
        assert [(event.kind, event.nbytes) for event in events if event.kind != "operation"] == counts

    # Between the layers, each matrix goes up once and its sums come down. Activations stay.
    first, last = min(spans[prefix][0] for prefix in network.layers), max(map(max, spans.values()))
    largest = max(entry.sums.nbytes for entry in found.values())
    assert all(event.nbytes <= largest for event in gpu.log[first:last] if event.kind == "download")
    uploaded = sum(event.nbytes for event in gpu.log if event.kind == "upload")
    weights = sum(tensor.byte_count for tensor in network.model.tensors.values())
    assert uploaded < weights + 2 * 4 * network.hparams.hidden_size * sum(map(len, chunks))

    for name, entry in collect(network, chunks, Machine(1), Store(), False, QUIET, bits=32).items():
        np.testing.assert_allclose(found[name].sums, entry.sums, rtol=1e-4, atol=1e-6 * entry.sums.mean())
