"""The settings that these towers honour, and those that llama.cpp fixes in its code."""

import re
import shutil
from functools import cache, partial

import numpy as np
import pytest
import torch
import transformers

import ggufkit
from fixtures import mtmd
from fixtures.checkpoints import cosines, edit_config, edit_weights
from fixtures.projectors import image_features, image_inputs, lfm2, picture
from fixtures.projectors.idefics3 import MARKERS, save_smolvlm
from fixtures.projectors.pixtral import save_mistral3, save_pixtral
from fixtures.tokenizers import read_json, write_json
from ggufkit.engine.machine import Machine
from ggufkit.engine.runner import Runner
from ggufkit.families import network_of
from ggufkit.families.projectors import vision_tower
from ggufkit.families.projectors.pixels import patch_grid, tile_chunk
from ggufkit.format.reader import read_model

pytestmark = pytest.mark.slow

PROCESSOR = "preprocessor_config.json"
SAVERS = {"pixtral": save_pixtral, "mistral3": save_mistral3, "lfm2": lfm2.save_lfm2_vl, "smol": save_smolvlm}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda name: SAVERS[name](tmp_path_factory.mktemp(name)))


@pytest.fixture
def copy_of(saved, tmp_path):
    return lambda name: shutil.copytree(saved(name), tmp_path / "model")


def convert(checkpoint):
    """The text model's path, the projector's or None, and the warnings."""
    events = []
    options = {"outtype": "f32", "force": True, "on_event": events.append}
    file = ggufkit.convert_model(checkpoint, checkpoint.parent / "out.gguf", **options)
    warnings = " ".join(e.text for e in events if isinstance(e, ggufkit.Note) and e.warning)
    return file.path, next((other.path for other in file.other_files), None), warnings


def edit_tower(folder, remove=(), **fields):
    tower = read_json(folder / "config.json")["vision_config"] | fields
    edit_config(folder, vision_config={key: value for key, value in tower.items() if key not in remove})


def assert_embeds_as_transformers(folder, size, llama, preprocess=image_inputs):
    """In our engine and in llama.cpp, where any row break has the text model's embedding."""
    image, (text, projector, _) = picture(*size), convert(folder)
    reference = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        expected = image_features(reference, preprocess(folder, image)).numpy()
    tower, network = vision_tower(read_model(projector)), network_of(read_model(projector))
    [tile] = tower.tiles(network.hparams, size)
    [ours] = Runner(network, Machine(1)).outputs([tile_chunk(tile, network.hparams, lambda: image, "")])
    np.testing.assert_allclose(ours, expected, atol=5e-3 * expected.std())
    with mtmd.load(llama, text, projector) as model:
        found = model.embeddings(image)
        if tower.row_break:
            columns = patch_grid(tile, network.hparams)[1] // network.hparams.merge_size
            row = reference.get_input_embeddings().weight[model.text.tokenize(tower.row_break, False)[0]]
            expected = np.insert(expected, range(columns, len(expected), columns), row.detach(), axis=0)
    assert cosines(expected, found).min() > 0.9999


def test_pixtral_takes_llavas_defaults(copy_of, llama):
    """They are the last layer but one, and GELU."""
    edit_config(folder := copy_of("pixtral"), ["vision_feature_layer", "multimodal_projector_bias"])
    edit_tower(folder, ["hidden_act", "image_size", "patch_size", "rope_parameters"])
    assert_embeds_as_transformers(folder, (112, 64), llama)


def test_mistral3_in_fp8_with_the_biases_and_merge_size_of_its_config(llama, tmp_path):
    fields = {"multimodal_projector_bias": True, "spatial_merge_size": 3}
    folder = save_mistral3(tmp_path / "model", fields, text={"model_type": "ministral3", "rope_theta": 1e6})

    def quantize(tensors, dtype=None):
        for name in [name for name in tensors if re.search(r"[qv]_proj|merging_layer", name)]:
            codes = (64 * tensors[name]).to(torch.float8_e4m3fn)
            tensors[name] = codes.to(dtype) / 64 if dtype else codes
            if not dtype:
                tensors[f"{name}_scale_inv"] = torch.tensor(1 / 64)
                tensors[name.replace(".weight", ".activation_scale")] = torch.tensor(0.1)

    edit_weights(folder, partial(quantize, dtype=torch.float32))
    assert_embeds_as_transformers(folder, (168, 126), llama)
    expected = convert(folder)[1].read_bytes()
    edit_weights(folder, quantize)
    edit_config(folder, quantization_config={"quant_method": "fp8", "activation_scheme": "static"})
    assert convert(folder)[1].read_bytes() == expected


def test_lfm2_leaves_out_stored_weights_that_never_run(llama, tmp_path):
    folder = lfm2.save_lfm2_vl(tmp_path / "model", vision={"vision_use_head": True, "num_patches": 144})
    edit_config(folder, projector_bias=False, projector_use_layernorm=False, vision_feature_layer=-2)
    assert_embeds_as_transformers(folder, (416, 160), llama, lfm2.preprocess)


def test_lfm2_of_the_first_release_lacks_its_last_layer(copy_of):
    expected = convert(folder := copy_of("lfm2"))[1].read_bytes()
    edit_tower(folder, num_hidden_layers=3)
    assert "missing tensors" in convert(folder)[2]
    edit_config(folder, vision_feature_layer=-2)
    assert convert(folder)[1].read_bytes() == expected


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("mistral3", [(20, 30), (333, 211), (1700, 1100)]),
        ("lfm2", [(50, 30), (1024, 700), (1025, 1000), (2100, 2000), (700, 1500), (4000, 300)]),
        ("smol", [(20, 30), (333, 211), (1000, 100)]),
    ],
)
def test_images_are_cut_as_llama_cpp_cuts_them(name, sizes, copy_of, llama):
    text, projector, _ = convert(copy_of(name))
    tower, hparams = vision_tower(read_model(projector)), network_of(read_model(projector)).hparams
    with mtmd.load(llama, text, projector) as model:
        for size in sizes:
            expected = []
            for tile in tower.tiles(hparams, size):
                rows, columns = (count // hparams.merge_size for count in patch_grid(tile, hparams))
                before, after = (model.text.tokenize(text, False) for text in (tile.before, tile.after))
                expected += [*before, *[None] * (rows * columns + bool(tower.row_break) * (rows - 1)), *after]
            assert model.layout(mtmd.MARKER, picture(*size)) == expected, size


@pytest.mark.parametrize(
    ("name", "fields", "tower", "cause"),
    [
        ("pixtral", {}, {"rope_parameters": {"rope_theta": 1e6}}, "rope_theta 1e+06"),
        ("pixtral", {}, {"hidden_act": "relu"}, "'relu'"),
        ("pixtral", {"projector_hidden_act": "silu"}, {}, "'silu'"),
        ("pixtral", {"vision_feature_layer": [-2, -1]}, {}, "vision_feature_layer"),
        ("pixtral", {"vision_feature_layer": -3}, {}, "vision_feature_layer"),
        ("pixtral", {"vision_feature_select_strategy": "default"}, {}, "first patch"),
        ("pixtral", {}, {"model_type": "clip_vision_model"}, "clip_vision_model is not supported"),
        ("mistral3", {"multimodal_projector_bias": True}, {}, "which the weights lack"),
        ("lfm2", {"projector_hidden_act": "relu"}, {}, "'relu'"),
        ("lfm2", {"downsample_factor": 3}, {}, "do not divide 512"),
        ("lfm2", {}, {"patch_size": 8}, "patch_embedding.weight has the shape"),
        ("smol", {"scale_factor": 3}, {}, "scale_factor"),
    ],
)
def test_a_tower_that_llama_cpp_would_run_differently_is_left_out(name, fields, tower, cause, copy_of):
    edit_config(folder := copy_of(name), **fields)
    edit_tower(folder, **tower)
    _, projector, warnings = convert(folder)
    assert projector is None and "Images will not work" in warnings and cause in warnings


def test_pixtral_needs_its_row_break_in_the_tokenizer(copy_of):
    path = copy_of("pixtral") / "tokenizer.json"
    path.write_bytes(path.read_bytes().replace(b"[IMG_BREAK]", b"[OTHER]"))
    _, projector, warnings = convert(path.parent)
    assert projector is None and "no [IMG_BREAK] token" in warnings


@pytest.mark.parametrize(
    ("name", "fields", "advice"),
    [
        ("mistral3", {"size": {"longest_edge": 560}}, "--image-max-tokens 400"),
        ("lfm2", {"max_image_tokens": 128}, "--image-min-tokens 64 --image-max-tokens 128"),
        ("lfm2", {"do_image_splitting": False}, "ignores the checkpoint's do_image_splitting"),
        ("lfm2", {"use_thumbnail": False, "max_tiles": 4}, "max_tiles"),
        ("smol", {"do_resize": False}, "longer side to 192"),
    ],
)
def test_preprocessing_that_no_key_can_ask_for_is_warned_of(name, fields, advice, copy_of):
    folder = copy_of(name)
    assert "llama.cpp" not in convert(folder)[2]
    write_json(folder / "processor_config.json", {"image_processor": read_json(folder / PROCESSOR) | fields})
    _, projector, warnings = convert(folder)
    assert projector and advice in warnings


@pytest.mark.parametrize("longest_edge", [64, 150])
def test_idefics3_has_as_many_tiles_as_in_transformers(longest_edge, copy_of, llama):
    edit_config(folder := copy_of("smol"), file=PROCESSOR, size={"longest_edge": longest_edge})
    image = picture(300, 220)
    with mtmd.load(llama, *convert(folder)[:2]) as model:
        tokens = model.layout(mtmd.MARKER, image).count(None)
    assert tokens == 16 * image_inputs(folder, image)["pixel_values"].shape[1]


def test_idefics3_warns_of_a_token_that_llama_cpp_will_not_find(llama, tmp_path):
    folder = save_smolvlm(tmp_path / "model", markers=[m for m in MARKERS if not m.startswith(("<g", "<r"))])
    text, projector, warnings = convert(folder)
    assert "needs a single token for '<global-img>'. " in warnings
    with mtmd.load(llama, text, projector) as model:
        assert model.layout(mtmd.MARKER, picture(192, 128)).count(-1) == 1
