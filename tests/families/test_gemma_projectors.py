"""What Gemma's projectors have beyond the others: audio, clipping, and settings that llama.cpp fixes."""

import shutil

import numpy as np
import pytest
import torch
import transformers

import ggufkit
from fixtures import mtmd
from fixtures.checkpoints import cosines, edit_weights
from fixtures.families import gemma4
from fixtures.projectors import picture
from fixtures.projectors.gemma import AUDIO, VISION, save_gemma3, save_gemma4
from fixtures.tokenizers import read_json, write_json
from ggufkit.engine.machine import Machine
from ggufkit.engine.runner import Runner
from ggufkit.families import network_of
from ggufkit.families.projectors import towers_of_model, vision_tower
from ggufkit.families.projectors.mel import sound_chunk
from ggufkit.families.projectors.pixels import tile_chunk
from ggufkit.format.model import TensorType
from ggufkit.format.reader import read_model

pytestmark = pytest.mark.slow

CONFIG, PROCESSOR = "config.json", "processor_config.json"


def sound(length):
    """A rising tone that swells and fades, in noise."""
    seconds = np.arange(length) / 16000
    tone = np.sin(2 * np.pi * (200 + 900 * seconds) * seconds) * np.sin(7 * seconds)
    return (0.3 * tone + 0.02 * np.random.default_rng(0).normal(size=length)).astype(np.float32)


def convert(checkpoint, folder, **options):
    """The text model's path, the projector's or None, and the warnings."""
    events = []
    file = ggufkit.convert_model(checkpoint, folder, on_event=events.append, **options)
    projector = next((other.path for other in file.other_files), None)
    return file.path, projector, " ".join(e.text for e in events if isinstance(e, ggufkit.Note) and e.warning)


@pytest.fixture(scope="module")
def e2b(tmp_path_factory):
    vision = VISION | {"pooling_kernel_size": 1, "num_hidden_layers": 1}
    text = gemma4.LARGE | {"hidden_size_per_layer_input": 0}
    return save_gemma4(tmp_path_factory.mktemp("e2b"), text, vision, AUDIO, dtype="bfloat16")


@pytest.fixture(scope="module")
def gemma3(tmp_path_factory):
    return save_gemma3(tmp_path_factory.mktemp("gemma3"), dtype="bfloat16")


@pytest.fixture(scope="module")
def files(e2b, tmp_path_factory):
    text, projector, warnings = convert(e2b, tmp_path_factory.mktemp("files"), outtype="f32")
    assert "llama.cpp" not in warnings
    return text, projector


def edited(checkpoint, tmp_path, file, section, **fields):
    folder = shutil.copytree(checkpoint, tmp_path / "edited")
    document = read_json(folder / file)
    (document[section] if section else document).update(fields)
    write_json(folder / file, document)
    return folder


@torch.no_grad()
def audio_features(checkpoint, samples):
    model = transformers.AutoModelForImageTextToText.from_pretrained(checkpoint, dtype=torch.float32)
    inputs = transformers.AutoFeatureExtractor.from_pretrained(checkpoint)([samples], return_tensors="pt")
    output = model.model.get_audio_features(**inputs)
    return output.pooler_output[output.attention_mask].numpy()


@pytest.mark.parametrize("length", [32_000, 21_357])
def test_a_sound_has_the_same_embeddings_in_all_three(e2b, files, llama, length):
    expected = audio_features(e2b, sound(length))
    with mtmd.load(llama, *files) as model:
        in_llama_cpp = model.embeddings(sound(length))
    projector = read_model(files[1])
    network = towers_of_model(projector)["audio"].network(projector)
    [ours] = Runner(network, Machine(1)).outputs([sound_chunk(sound(length), network.hparams.mel_bins)])
    for found in (in_llama_cpp, ours):
        assert cosines(expected, found).min() > 0.999
        assert np.linalg.norm(found) == pytest.approx(np.linalg.norm(expected), rel=0.01)


def test_a_calibrated_projector_keeps_audio_and_positions_in_16_bits(e2b, llama, tmp_path):
    (tmp_path / "images").mkdir()
    picture(90, 50).save(tmp_path / "images" / "waves.png")
    calibration = ggufkit.Calibration(images=tmp_path / "images", chunks=2, chunk_size=32)
    file = ggufkit.quantize_model(e2b, "Q4_0", tmp_path, calibrate=calibration, mmproj_type="Q4_0")
    [projector] = [other.path for other in file.other_files]
    tensors = read_model(projector).tensors
    assert tensors["v.blk.0.ffn_up.weight"].type is TensorType.Q4_0
    for name in ("v.position_embd.weight", "a.blk.0.ffn_up.weight", "mm.a.input_projection.weight"):
        assert tensors[name].type is TensorType.BF16
    with mtmd.load(llama, file.path, projector) as model:
        assert cosines(audio_features(e2b, sound(8000)), model.embeddings(sound(8000))).min() > 0.99


@pytest.mark.parametrize(("outtype", "kind"), [("q8_0", "BF16"), ("f16", "F16"), ("f32", "F32")])
def test_the_projection_that_llama_cpp_transposes_is_never_quantized(gemma3, tmp_path, outtype, kind):
    file = ggufkit.convert_model(gemma3, tmp_path, outtype=outtype, mmproj=True)
    assert read_model(file.path).tensors["mm.input_projection.weight"].type.name == kind


def test_bounds_may_be_infinite_and_llama_cpp_clamps_a_shared_input_in_place(e2b, llama, tmp_path):
    def change(tensors):
        for name, tensor in tensors.items():
            if "vision" in name and name.endswith(("_min", "_max")):
                is_tight = "q_proj.input" in name or "gate_proj.input" in name
                tensor.mul_(0.3 if is_tight else torch.inf)

    edit_weights(checkpoint := shutil.copytree(e2b, tmp_path / "edited"), change)
    text, projector, warnings = convert(checkpoint, tmp_path, outtype="f32")
    assert "v.blk.0.attn_k.weight, v.blk.0.attn_v.weight" in warnings and "v.blk.0.ffn_up.weight" in warnings
    image, network = picture(80, 56), network_of(read_model(projector))
    [tile] = vision_tower(network.model).tiles(network.hparams, image.size)
    [ours] = Runner(network, Machine(1)).outputs([tile_chunk(tile, network.hparams, lambda: image, "")])
    with mtmd.load(llama, text, projector) as model:
        assert cosines(ours, model.embeddings(image)).min() > 0.999


@pytest.mark.parametrize(
    ("file", "section", "fields", "left", "cause"),
    [
        (CONFIG, "vision_config", {"rope_parameters": {"rope_theta": 1e4}}, "audio", "rope_theta of 10000"),
        (CONFIG, "vision_config", {"hidden_activation": "silu"}, "audio", "'silu'"),
        (CONFIG, "vision_config", {"standardize": True}, "audio", "vision_tower.std_bias"),
        (CONFIG, "audio_config", {"attention_context_left": 7}, "vision", "attention_context_left 7"),
        (PROCESSOR, "image_processor", {"pooling_kernel_size": 2}, "audio", "pooling_kernel_size"),
        (PROCESSOR, "feature_extractor", {"hop_length": 128}, "vision", "hop_length 128"),
        (PROCESSOR, "feature_extractor", {"per_bin_mean": [1.0] * 128}, "vision", "per_bin_mean"),
    ],
)
def test_a_tower_that_llama_cpp_would_run_differently_is_left_out(
    e2b, tmp_path, file, section, fields, left, cause
):
    _, projector, warnings = convert(edited(e2b, tmp_path, file, section, **fields), tmp_path)
    assert "will not work" in warnings and cause in warnings
    assert list(towers_of_model(read_model(projector))) == [left]


def test_another_number_of_soft_tokens_gives_the_options_for_it(e2b, tmp_path):
    *_, warnings = convert(edited(e2b, tmp_path, PROCESSOR, "image_processor", max_soft_tokens=560), tmp_path)
    assert "--image-min-tokens 504 --image-max-tokens 560 -ub 560" in warnings


def test_pan_and_scan_is_a_warning(gemma3, tmp_path):
    checkpoint = edited(gemma3, tmp_path, "preprocessor_config.json", None, do_pan_and_scan=True)
    _, projector, warnings = convert(checkpoint, tmp_path)
    assert projector and "no pan and scan" in warnings


def test_the_unified_projector_is_left_out_with_its_reason(e2b, tmp_path):
    _, projector, warnings = convert(
        edited(e2b, tmp_path, CONFIG, None, model_type="gemma4_unified"), tmp_path
    )
    assert not projector
    assert "Images will not work" in warnings and "build 9222 lacks" in warnings
