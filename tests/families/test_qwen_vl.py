"""The Qwen vision models as they are really saved, and where llama.cpp runs them in its own way."""

import base64
import io
import shutil
from functools import cache

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import ggufkit
from fixtures import mtmd
from fixtures.checkpoints import cosines, edit_config, edit_weights, load_reference, reference_logits
from fixtures.comparison import IDS, assert_runs_as
from fixtures.projectors import image_inputs, picture, qwen
from fixtures.readers import metadata_of
from fixtures.tokenizers import read_json, update_json, write_json
from ggufkit.engine.machine import Machine
from ggufkit.engine.runner import Runner
from ggufkit.families import network_of
from ggufkit.families.projectors import vision_tower
from ggufkit.families.projectors.pixels import tile_chunk
from ggufkit.format.reader import read_model
from ggufkit.verify.server import serving

pytestmark = pytest.mark.slow

PROCESSOR = "preprocessor_config.json"


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    return cache(lambda kind: getattr(qwen, f"save_{kind}")(tmp_path_factory.mktemp(kind) / "Tiny"))


@pytest.fixture
def own(stock, tmp_path):
    return lambda kind: shutil.copytree(stock(kind), tmp_path / "Tiny")


def convert(folder):
    """The text model, the projector or None, and the warnings."""
    events = []
    file = ggufkit.convert_model(folder, folder.parent, outtype="f32", force=True, on_event=events.append)
    warnings = [event.text for event in events if isinstance(event, ggufkit.Note) and event.warning]
    warned = " ".join(text for text in warnings if "chat template" not in text)
    return file.path, next((other.path for other in file.other_files), None), warned


def assert_same_files(first, second):
    for ours, theirs in zip(convert(first)[:2], convert(second)[:2], strict=True):
        assert ours.read_bytes() == theirs.read_bytes()


def edit_section(folder, section, **fields):
    edit_config(folder, **{section: read_json(folder / "config.json")[section] | fields})


def rename(folder, change):
    def renamed(tensors):
        tensors |= {change(name): tensors.pop(name) for name in list(tensors)}

    edit_weights(folder, renamed)


@torch.no_grad()
def in_transformers(folder, image, model=None):
    model = model or transformers.AutoModelForImageTextToText.from_pretrained(folder)
    return qwen.features(model, image_inputs(folder, image)).numpy()


def in_llama_cpp(llama, text, projector, image):
    with mtmd.load(llama, text, projector) as model:
        return model.embeddings(image)


def in_our_engine(projector, image):
    network = network_of(model := read_model(projector))
    [tile] = vision_tower(model).tiles(network.hparams, image.size)
    return Runner(network, Machine(1)).outputs([tile_chunk(tile, network.hparams, lambda: image, "")])[0]


@pytest.mark.parametrize("prefix", ["visual.", "model.visual.", "model.language_model.visual."])
def test_the_tower_may_have_any_trainers_prefix(stock, own, prefix):
    rename(folder := own("qwen3_5_moe"), lambda n: prefix + n.split("visual.")[1] if "visual." in n else n)
    assert_same_files(folder, stock("qwen3_5_moe"))


@pytest.mark.parametrize("kind", ["qwen2_vl", "qwen2_5_vl"])
@pytest.mark.parametrize("is_also_nested", [False, True])
def test_the_configs_of_transformers_4_give_the_same_files(stock, own, kind, is_also_nested):
    config = read_json((folder := own(kind)) / "config.json")
    text = config.pop("text_config")
    rope = text.pop("rope_parameters")
    scaling = {"type": "mrope", "mrope_section": rope["mrope_section"]}
    text |= {"rope_theta": rope["rope_theta"], "rope_scaling": scaling, "sliding_window": 32}
    del config["vision_config"]["rope_parameters"], text["layer_types"]
    write_json(folder / "config.json", text | config | ({"text_config": text} if is_also_nested else {}))
    assert_same_files(folder, stock(kind))


def publish_experts(folder):
    def transpose(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            tensors[name] = tensors[name].mT.contiguous()

    edit_weights(folder, transpose)


@pytest.mark.parametrize("size", [96, 128, 256])  # the last two make one tensor square
def test_experts_may_be_transposed(tmp_path, llama, size):
    folder = qwen.save_qwen3_vl_moe(tmp_path / "Tiny", text={"moe_intermediate_size": size})
    expected = reference_logits(folder, IDS)
    for _ in range(2):
        assert_runs_as(expected, convert(folder)[0], llama)
        publish_experts(folder)


def test_an_adapter_is_merged_into_the_tower_and_the_published_experts(own, llama, tmp_path):
    model, image = load_reference(base := own("qwen3_vl_moe")), picture(320, 224)
    parameters = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    config = peft.LoraConfig(r=2, target_modules=["qkv", "linear_fc2"], target_parameters=parameters)
    peft.get_peft_model(model, config).save_pretrained(adapter := tmp_path / "tuned" / "Adapter")
    factors = load_file(path := adapter / "adapter_model.safetensors")
    save_file({name: torch.randn_like(factor) / 16 for name, factor in factors.items()}, path)
    merged = peft.PeftModel.from_pretrained(load_reference(base), adapter).merge_and_unload()
    publish_experts(base)
    text, projector, _ = convert(adapter)
    found = in_llama_cpp(llama, text, projector, image)
    assert cosines(in_transformers(base, image, merged), found).min() > 0.999
    assert_runs_as(merged(torch.tensor([IDS])).logits[0].detach().numpy(), text, llama)


def test_a_text_only_save_is_warned_of_only_if_its_config_has_a_tower(own):
    folder = own("qwen3_5")
    whole = convert(folder)[0].read_bytes()
    edit_weights(folder, lambda t: [t.pop(name) for name in list(t) if "visual." in name])
    text, projector, warned = convert(folder)
    assert not projector and "Images will not work" in warned and text.read_bytes() == whole
    config = read_json(folder / "config.json")["text_config"] | {"architectures": ["Qwen3_5ForCausalLM"]}
    write_json(folder / "config.json", config)
    text, projector, warned = convert(folder)
    assert not projector and not warned and text.read_bytes() == whole


@pytest.mark.parametrize(
    "settings",
    [
        {"min_pixels": 16384, "max_pixels": 262144},
        {"size": {"shortest_edge": 16384, "longest_edge": 262144}},
        {"size": {"min_pixels": 16384, "max_pixels": 262144}},
        {"size": {"shortest_edge": 16384, "longest_edge": 1 << 24}, "min_pixels": None, "max_pixels": 262144},
    ],
)
def test_the_pixel_limits_are_read_in_any_spelling(own, settings):
    update_json((folder := own("qwen3_5")) / PROCESSOR, **settings)
    _, projector, warned = convert(folder)
    keys = metadata_of(projector)
    assert [keys[f"clip.vision.image_{end}_pixels"] for end in ("min", "max")] == [16384, 262144]
    assert "--image-min-tokens 16 --image-max-tokens 256" in warned


@pytest.mark.parametrize("size", [(30, 50), (210, 70), (333, 201)])
def test_our_engine_resizes_and_pads_as_llama_cpp_does_whatever_the_limits(own, llama, size):
    update_json((folder := own("qwen2_vl")) / PROCESSOR, min_pixels=784 * 20, max_pixels=784 * 30)
    text, projector, _ = convert(folder)
    theirs = in_llama_cpp(llama, text, projector, picture(*size))
    assert cosines(theirs, in_our_engine(projector, picture(*size))).mean() > 0.99


@pytest.mark.parametrize(
    ("kind", "fields", "cause"),
    [
        ("qwen3_5", {"spatial_merge_size": 4}, "spatial_merge_size"),
        ("qwen3_5", {"rope_parameters": {"rope_theta": 100.0}}, "rope_theta"),
        ("qwen3_5", {"hidden_act": "relu"}, "relu"),
        ("qwen3_5", {"num_position_embeddings": 2000}, "not a square"),
        ("qwen3_5", {"patch_size": 14}, "patch_size as 16"),
        ("qwen3_vl", {"deepstack_visual_indexes": [2, 0]}, "not in order"),
        ("qwen2_5_vl", {"window_size": 56}, "window_size"),
        ("qwen2_5_vl", {"depth": 4, "fullatt_block_indexes": [1]}, "fixed interval"),
        ("qwen2_5_vl", {"fullatt_block_indexes": "all"}, "a list of whole numbers"),
        ("qwen2_vl", {"mlp_ratio": 1}, "intermediate size"),
    ],
)
def test_a_tower_that_llama_cpp_would_run_differently_is_left_out(own, kind, fields, cause):
    edit_section(folder := own(kind), "vision_config", **fields)
    _, projector, warned = convert(folder)
    assert not projector and "Images will not work" in warned and cause in warned


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("qwen2_vl", {"hidden_act": "silu", "temporal_patch_size": 1}),
        ("qwen2_5_vl", {"hidden_act": "gelu", "fullatt_block_indexes": [7, 15], "temporal_patch_size": 3}),
        ("qwen2_5_vl", {"fullatt_block_indexes": [0, 1], "window_size": 56}),
    ],
)
def test_other_settings_of_the_tower_are_followed(tmp_path, llama, kind, fields):
    folder, image = getattr(qwen, f"save_{kind}")(tmp_path / "Tiny", vision=fields), picture(168, 140)
    update_json(folder / PROCESSOR, temporal_patch_size=fields.get("temporal_patch_size", 2))
    (text, projector, warned), expected = convert(folder), in_transformers(folder, image)
    assert not warned
    assert cosines(expected, in_llama_cpp(llama, text, projector, image)).min() > 0.9999
    assert cosines(expected, in_our_engine(projector, image)).min() > 0.9999


def test_llama_cpp_differs_only_in_how_it_interpolates_the_positions(tmp_path, llama):
    folder = qwen.save_qwen3_5(tmp_path / "Tiny", vision={"num_position_embeddings": 256})
    seeded = torch.Generator().manual_seed(0)
    edit_weights(folder, lambda t: [t[name].normal_(generator=seeded) for name in t if "pos_embed" in name])
    text, projector, _ = convert(folder)
    for size, is_resized in (((256, 256), False), ((320, 224), True)):
        expected = in_transformers(folder, image := picture(*size))
        assert cosines(expected, in_our_engine(projector, image)).min() > 0.9999
        assert (cosines(expected, in_llama_cpp(llama, text, projector, image)).min() < 0.999) == is_resized


def test_sections_that_llama_cpp_cannot_run_keep_the_text_exact(tmp_path, llama):
    rope = qwen.QWEN3_ROPE | {"mrope_section": [24, 4, 4], "rope_theta": 1e4}
    folder = qwen.save_qwen3_vl(tmp_path / "Tiny", text={"rope_parameters": rope})
    text, _, warned = convert(folder)
    assert "mrope_section" in warned and "for images" in warned
    assert_runs_as(reference_logits(folder, IDS), text, llama)


def test_the_server_answers_about_an_image_with_as_many_mergers_as_text_layers(tmp_path, llama):
    folder = qwen.save_qwen3_vl(tmp_path / "Tiny", vision={"deepstack_visual_indexes": [0, 1, 8]})
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %} is")
    text, projector, _ = convert(folder)
    picture(320, 224).save(png := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    message = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
    [program] = llama.command("llama-server")
    with serving(program, text, 1, "--mmproj", str(projector)) as server:
        body = {"messages": [message], "max_tokens": 1, "temperature": 0, "logprobs": True, "top_logprobs": 5}
        answer = server.ask("/v1/chat/completions", body)

    marked = f"<|vision_start|>{'<|image_pad|>' * 70}<|vision_end|> is"
    ids = transformers.AutoTokenizer.from_pretrained(folder).encode(marked, return_tensors="pt")
    inputs = qwen.with_token_types(
        model := load_reference(folder), image_inputs(folder, picture(320, 224)), ids
    )
    expected = model(ids, **inputs).logits[0, -1].detach().log_softmax(0).topk(5).values
    found = [top["logprob"] for top in answer["choices"][0]["logprobs"]["content"][0]["top_logprobs"]]
    assert answer["usage"]["prompt_tokens"] == ids.shape[1]
    np.testing.assert_allclose(found, expected, atol=0.03)


def test_images_calibrate_the_deepstack_mergers_too(stock, llama, tmp_path):
    (images := tmp_path / "images").mkdir()
    for seed in range(4):
        picture(320, 200 + 20 * seed, seed).save(images / f"{seed}.png")
    folder, image = stock("qwen3_vl"), picture(320, 224, seed=99)
    expected, errors = in_transformers(folder, image), []
    for calibrate in (False, ggufkit.Calibration(images=images, chunks=4, chunk_size=32)):
        output = f"{tmp_path / str(bool(calibrate))}/"
        file = ggufkit.quantize_model(folder, "Q4_0", output, mmproj_type="Q4_0", calibrate=calibrate)
        found = in_llama_cpp(llama, file.path, file.other_files[0].path, image)
        errors.append(np.square(found - expected).reshape(len(found), 2, -1).sum((0, 2)))
    assert (errors[1] < 0.6 * errors[0]).all()
