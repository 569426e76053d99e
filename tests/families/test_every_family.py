"""Every declared family, against both transformers and llama.cpp.

One of them is not enough: a mistake in a family's table can cancel one in its steps.
"""

from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from gguf import MODEL_ARCH_NAMES, GGUFWriter, get_tensor_name_map

import ggufkit
from fixtures.adapters import every_matrix, save_adapter
from fixtures.checkpoints import cosines, load_reference, mean_divergence, run_reference
from fixtures.families import all_cases
from fixtures.readers import imatrix_difference, types_of
from fixtures.tokenizers import read_json
from ggufkit.convert.renamed import closest_family
from ggufkit.engine.machine import Machine
from ggufkit.engine.runner import Runner
from ggufkit.families import family_of_model
from ggufkit.format.reader import read_model
from ggufkit.quantize.plan.file_plan import plan_file
from ggufkit.quantize.plan.overrides import Overrides
from ggufkit.quantize.plan.presets import PRESETS
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.checkpoint import read_checkpoint
from ggufkit.sources.location import Repository

CASES = all_cases()
TOKENS = 96  # more than any case's sliding window
CHUNKS, CHUNK_SIZE = 3, 128


@dataclass
class Converted:
    """`expected` is transformers' logits, or an embedding model's state for each token."""

    checkpoint: Path
    file: Path
    purpose: str
    reference: torch.nn.Module
    ids: list
    expected: np.ndarray

    def in_llama_cpp(self, llama, file, adapter=None):
        with llama.load(file) as model:
            if adapter:
                model.use_adapter(adapter)
            return model.embeddings(self.ids) if self.purpose == "embedding" else model.logits(self.ids)

    def distance(self, outputs):
        if self.purpose == "embedding":
            return 1 - cosines(self.expected, outputs).mean()
        return mean_divergence(self.expected, outputs)

    def pooled(self):
        path = self.checkpoint / "1_Pooling/config.json"
        first = path.exists() and read_json(path)["pooling_mode_cls_token"]
        return self.expected[:1] if first else self.expected.mean(0, keepdims=True)


@pytest.fixture(scope="module", params=CASES)
def converted(request, converted_case):
    checkpoint, file = converted_case(request.param)
    reference = load_reference(checkpoint, purpose := read_model(file).purpose)
    # An encoder and its decoder each get enough tokens to pass the farthest relative position.
    ids = np.random.default_rng(0).integers(4, 250, 280 if purpose == "encoder-decoder" else TOKENS).tolist()
    return Converted(checkpoint, file, purpose, reference, ids, run_reference(reference, ids))


def test_our_forward_pass_matches_transformers(converted):
    model = read_model(converted.file)
    family = family_of_model(model)
    [outputs] = Runner(family.network(model), Machine(1)).outputs([converted.ids])
    expected = converted.pooled() if converted.purpose == "embedding" else converted.expected
    np.testing.assert_allclose(outputs, expected, atol=1e-3 * converted.expected.std())


@pytest.mark.slow
def test_one_matrix_at_a_time_gives_the_same_bits(converted):
    model, chunks = read_model(converted.file), [converted.ids, converted.ids[:4]]
    family = family_of_model(model)
    whole, partly_loaded = (
        Runner(family.network(model), machine).outputs(chunks)
        for machine in (Machine(1), Machine(1, weight_room=0))
    )
    assert all(map(np.array_equal, whole, partly_loaded))


def test_llama_cpp_matches_transformers(converted, llama):
    assert converted.distance(converted.in_llama_cpp(llama, converted.file)) < 1e-4
    with llama.load(converted.file) as model:
        if converted.purpose == "embedding":
            assert cosines(converted.pooled(), model.embeddings(converted.ids, pooled=True)) > 0.9999
        if converted.purpose == "encoder-decoder":
            prompt = "The quick brown fox jumps over the river."
            # transformers' cache is too short for a decoder that is deeper than its encoder.
            options = {"max_new_tokens": 8, "use_cache": False}
            ids = converted.reference.generate(torch.tensor([model.tokenize(prompt)]), **options)[0, 1:]
            text = model.detokenize(ids.tolist()).strip()
            assert len(text) >= 8
            assert llama.complete(converted.file, prompt, tokens=12).strip().startswith(text)


@pytest.mark.slow
def test_an_adapter_in_llama_cpp_matches_peft(converted, llama, tmp_path):
    """It fails for a matrix that llama.cpp does not adapt, until the family's `without_lora` names it."""
    family, reference = family_of_model(read_model(converted.file)), deepcopy(converted.reference)
    refused = *family.without_lora, *family.aborts_with_lora
    skipped = [family.weights[name].source.split(".")[-2] for name in refused]
    patterns = {"rank_pattern": {"k_proj|gate_up_proj": 2}, "alpha_pattern": {"v_proj|down_proj": 1}}
    options = {"r": 6, "lora_alpha": 2, "use_rslora": True} | patterns | every_matrix(reference, skipped)
    trained = save_adapter(tmp_path / "adapter", reference, **options).get_base_model()
    adapted = replace(converted, expected=run_reference(trained, converted.ids))
    file = ggufkit.convert_model(tmp_path / "adapter", tmp_path, adapter=True, outtype="f32").path
    distance = adapted.distance(converted.in_llama_cpp(llama, converted.file, file))
    assert distance < min(1e-4, 1e-3 * adapted.distance(converted.expected))


def framed_chunks(converted, llama, text):
    """Every text of an encoder ends in its closing token, and a decoder goes on from its start token."""
    with llama.load(converted.file, vocab_only=True) as model:
        ids, frame = model.tokenize(text, parse_special=False), model.tokenize("")
    cut = CHUNK_SIZE // 2 - 1
    for chunk in np.reshape(ids[: CHUNKS * CHUNK_SIZE], (CHUNKS, -1)).tolist():
        if converted.purpose == "embedding":
            yield [*frame[:-1], *chunk[len(frame) - 1 : -1], frame[-1]]
        else:
            yield [*chunk[:cut], *frame, converted.reference.config.decoder_start_token_id, *chunk[cut:-2]]


def pad_encoder(model):
    """As in the file, copies of the first layer that add nothing make the encoder as deep as the decoder."""
    while len(model.encoder.block) < len(model.decoder.block):
        attention, feed_forward = (idle := deepcopy(model.encoder.block[0])).layer
        torch.nn.init.zeros_(attention.SelfAttention.o.weight)
        torch.nn.init.zeros_(feed_forward.DenseReluDense.wo.weight)
        model.encoder.block.append(idle)


def write_imatrix_from_hooks(converted, chunks, path):
    """For the models whose chunks llama-imatrix cannot frame. The gguf package names the tensors."""
    architectures = {name: architecture for architecture, name in MODEL_ARCH_NAMES.items()}
    names = get_tensor_name_map(architectures[read_model(converted.file).architecture], 8)
    model, inputs = load_reference(converted.checkpoint, converted.purpose), {}
    if converted.purpose == "encoder-decoder":
        pad_encoder(model)
    for source, module in model.named_modules():
        name = names.get_name(source.replace("self_attn.q_proj", "attn.Wqkv"))  # nomic-bert's are fused
        if isinstance(module, torch.nn.Linear) and "blk." in (name or ""):
            seen = inputs[name] = []
            module.register_forward_pre_hook(
                lambda module, arguments, seen=seen: seen.append(arguments[0][0])
            )
    for chunk in chunks:
        run_reference(model, chunk)
    writer = GGUFWriter(path, "imatrix")
    for name, seen in inputs.items():
        writer.add_tensor(f"{name}.weight.in_sum2", torch.cat(seen).square().sum(0).numpy())
        writer.add_tensor(f"{name}.weight.counts", np.float32([sum(map(len, seen))]))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.slow
def test_imatrix_matches_llama_imatrix_or_hooks(converted, llama, text_file, tmp_path):
    theirs = tmp_path / "theirs.gguf"
    if converted.purpose == "decoder":
        options = ["-c", CHUNK_SIZE, "--chunks", CHUNKS, "--no-ppl", "-t", 1]
        options += ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]
        llama.run("llama-imatrix", "-m", converted.file, "-f", text_file, "-o", theirs, *options)
    else:
        write_imatrix_from_hooks(
            converted, framed_chunks(converted, llama, text_file.read_text("utf-8")), theirs
        )
    calibration = ggufkit.Calibration(files=[text_file], chunk_size=CHUNK_SIZE, chunks=CHUNKS)
    ours = ggufkit.compute_imatrix(converted.checkpoint, tmp_path / "ours.gguf", calibration=calibration)
    assert imatrix_difference(ours.path, theirs) < 0.01


def test_under_another_name_the_family_is_found(converted):
    """If another one is, this family's `config_keys` lack the settings that tell the two apart."""
    checkpoint = read_checkpoint(Repository(converted.checkpoint, Reporter()))
    config, unknown = checkpoint.config, {"architectures": ["NovelForCausalLM"], "model_type": "novel"}
    if "text_config" in config:
        config = config.with_fields(text_config=config.fields["text_config"] | unknown)
    match = closest_family(replace(checkpoint, config=config.with_fields(**unknown)))
    assert (match.family.architecture, match.unread) == (read_model(converted.file).architecture, [])


def test_presets_give_llama_quantizes_types_and_spare_what_must_stay_f32(converted, llama):
    model = read_model(converted.file)
    roles = family_of_model(model).network(model).roles
    spared = {name for name, role in roles.items() if not role.is_quantized}
    for preset in ("Q2_K", "Q3_K_M", "IQ4_XS", "Q4_K_M"):
        plan = plan_file(model, PRESETS[preset], Overrides(), False, Reporter())
        ours = {choice.source.name: choice.type.name for choice in plan.choices}
        assert ours == llama.planned_types(converted.file, preset), preset
        assert {ours[name] for name in spared} == {"F32"}, preset


@pytest.mark.slow
def test_q4_k_m_runs_and_best_effort_beats_it_at_its_size(converted, llama, tmp_path, small_samples):
    # With fewer chunks none is held back, and the run's own check would take a longer text.
    options = {"calibrate": ggufkit.Calibration(chunk_size=CHUNK_SIZE, chunks=8), "threads": 1}
    preset = ggufkit.quantize_model(converted.checkpoint, "Q4_K_M", tmp_path / "preset.gguf", **options)
    assert {"Q4_K", "Q6_K"} <= set(types_of(preset.path).values())
    outputs = converted.in_llama_cpp(llama, preset.path)
    assert converted.distance(outputs) < 0.25 * converted.distance(np.roll(outputs, 1, axis=0))

    options |= {"effort": "best", "target_size": preset.size}
    best = ggufkit.quantize_model(converted.file, output=tmp_path / "best.gguf", **options)
    assert 0.99 * preset.size <= best.path.stat().st_size <= preset.size
    assert converted.distance(converted.in_llama_cpp(llama, best.path)) < converted.distance(outputs)
