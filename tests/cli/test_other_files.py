"""What each command says of projectors, drafts, rerankers and adapters, and the lines that run them."""

import base64
import io
import shlex
import shutil
from pathlib import Path

import pytest
import transformers
from huggingface_hub import ModelCard
from transformers.models.auto.image_processing_auto import AutoImageProcessor

import ggufkit
from fixtures.adapters import load_model, save_adapter
from fixtures.checkpoints import edit_weights
from fixtures.drafts import save_with_layer_inside
from fixtures.projectors import picture, qwen
from fixtures.readers import metadata_of
from fixtures.retrieval import DOCUMENTS, QUERY, save_bert_reranker, serving
from ggufkit.evaluate import plot
from ggufkit.runtime.units import human_size

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::ggufkit.GgufkitWarning")]


@pytest.fixture(scope="module")
def qwen3_5(tmp_path_factory):
    """A checkpoint with a tower and a prediction layer, and its three files."""
    folder = tmp_path_factory.mktemp("qwen")
    checkpoint = qwen.save_qwen3_5(folder / "Owl-2M")
    hidden = load_model(checkpoint).config.text_config.hidden_size

    def add_layer(tensors):
        last = next(name for name in tensors if ".self_attn.q_proj" in name).partition("self_attn")[0]
        own = {name.replace(last, "mtp.layers.0."): t for name, t in tensors.items() if name.startswith(last)}
        norm = own["mtp.layers.0.input_layernorm.weight"]
        own |= {f"mtp.{x}.weight": norm for x in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
        own["mtp.fc.weight"] = norm.new_ones(hidden).diag().repeat(1, 2)
        tensors |= {name: tensor.clone() for name, tensor in own.items()}

    edit_weights(checkpoint, add_layer)
    file = ggufkit.convert_model(checkpoint, folder, outtype="f16")
    return checkpoint, file.path, *(other.path for other in file.other_files)


@pytest.fixture
def no_plot(monkeypatch):
    monkeypatch.setattr(plot, "find_spec", lambda name: None)


def server_options(text, index=0):
    """Of a llama-server line in closing lines or a card."""
    lines = [line for line in text.splitlines() if line.strip().startswith("llama-server -m")]
    return shlex.split(lines[index])[2:]


def png():
    picture(96, 64).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def test_the_closing_lines_serve_images_and_drafts(gguf, llama, qwen3_5):
    checkpoint, *files = qwen3_5
    planned, done = (
        gguf("convert", checkpoint, "--outtype", "f16", *more).out for more in (["--dry-run"], [])
    )
    for file in files:
        assert f"Would write {file.name}\n" in planned
        assert f"Wrote {file.name}\n" in done and f"({file.stat().st_size:,} bytes)" in done
    assert "with text only" in done and "lacks the architecture" in done
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{png()}"}}
    request = {
        "messages": [{"role": "user", "content": [image]}],
        "max_tokens": 8,
        "grammar": "root ::= [a-z]{30}",
    }
    with serving(llama, *server_options(done)) as post:
        assert post("/v1/chat/completions", request)["choices"][0]["message"]["content"]
    request["messages"][0]["content"] = "Hello"
    with serving(llama, *server_options(done, 1)) as post:
        assert post("/v1/chat/completions", request)["timings"]["draft_n"] > 0


def test_a_projector_is_listed_once_and_then_as_kept(gguf, tiny_smolvlm):
    checkpoint = tiny_smolvlm[0]
    for state, more in (("Would write", ["--dry-run"]), ("Wrote", []), ("Kept", [])):
        out = gguf("quantize", checkpoint, "Q8_0,F16", *more).out
        [line] = [line for line in out.splitlines() if "mmproj-" in line and "bytes" in line]
        assert line.startswith(state)
    assert "\nKept mmproj-Seer-2M-F16.gguf\n" in gguf("quantize", checkpoint, "Q4_0").out
    from_file = gguf("quantize", "Seer-2M-F16.gguf", "Q5_0").out
    assert server_options(from_file) == ["Seer-2M-Q5_0.gguf", "--mmproj", "mmproj-Seer-2M-F16.gguf"]


@pytest.mark.parametrize(("flag", "option"), [("--mmproj", "--mmproj"), ("--mtp", "-md")])
def test_a_part_written_alone_is_run_with_its_model(gguf, qwen3_5, flag, option):
    checkpoint, text, *_ = qwen3_5
    out = gguf("convert", checkpoint, flag).out
    assert server_options(out)[:2] == ["MODEL.gguf", option] and "any file of Owl-2M" in out
    shutil.copy(text, ".")
    out = gguf("convert", checkpoint, flag).out
    assert out.startswith("Kept ")
    assert server_options(out)[:2] == [text.name, option] and "ollama" not in out


def test_inspect_says_what_each_file_belongs_to(gguf, qwen3_5):
    _, text, projector, draft = qwen3_5
    for file, words in ((projector, "qwen3vl_merger"), (draft, "This is a draft")):
        assert words in (out := gguf("inspect", file).out) and f"{text.name} (" in out
        assert ggufkit.inspect_file(file).summary["belongs_to"]["name"] == "Owl-2M"
    listed = gguf("inspect", text, "--json").json["summary"]["other_files"]
    assert [(Path(each["path"]), each["problems"]) for each in listed] == [(projector, []), (draft, [])]
    assert f"{draft.name} is optional and not counted" in gguf("inspect", text, "--vram", "1G").out


def test_commands_that_need_a_model_say_what_they_were_given(gguf, qwen3_5):
    checkpoint, text, projector, draft = qwen3_5
    for file, kind in ((projector, "a projector"), (draft, "a draft")):
        assert gguf("modelfile", file, status=1).failed_with(kind, str(text))
        assert gguf("eval", file, "--reference", checkpoint, status=1).failed_with(kind)
        assert gguf("imatrix", file, "--chunks", 1, status=1 + (file is projector)).failed_with(kind[2:])
    assert gguf("tokenize", projector, "a", status=1).failed_with("a projector")
    assert gguf("tokenize", draft, "a b", "--ids").out == gguf("tokenize", text, "a b", "--ids").out
    for command in (["split", projector], ["quantize", projector, "Q8_0"], ["convert", projector]):
        assert gguf(*command, "--split-max-size", "1M", status=1).failed_with("cannot be split")


def test_an_edit_keeps_a_projector_loadable(gguf, tiny_smolvlm):
    edit = ("edit", tiny_smolvlm[2], "-o", "./")
    gguf(*edit, "--set", "general.license=mit")
    assert metadata_of("mmproj-Seer-2M-edited.gguf")["general.license"] == "mit"
    assert gguf(*edit, "--remove", "clip.vision.image_mean", status=1).failed_with("image_mean is missing")
    assert gguf(*edit, "--set", "clip.vision.block_count=3", status=1).failed_with("v.blk.2")
    assert gguf(*edit, "--vocab-from", tiny_smolvlm[0], status=1).failed_with("is a projector")


def test_the_card_lists_and_uploads_every_file(gguf, qwen3_5, no_plot):
    done = gguf("quantize", qwen3_5[0], "Q8_0,Q4_0", "--card", "--eval-chunks", 1, "-o", "out/")
    card, files = ModelCard.load("out/README.md"), {path.name for path in Path("out").glob("*.gguf")}
    assert len(files) == 5 and files <= set(shlex.split(done.out.splitlines()[-1]))
    assert all(f"]({name})" in card.text and f"  {name}\n" in card.text for name in files)
    (model, _, projector), draft = server_options(card.text), server_options(card.text, 1)[2]
    assert {Path(name).name for name in (model, projector, draft)} <= files and draft == f"./mtp-{model[2:]}"
    assert card.data.pipeline_tag == "image-text-to-text" and "do not pull this repository" in card.text
    assert "\nollama run" not in card.text and " --no-mmproj --spec-type draft-mtp " in card.text
    fit = gguf("inspect", f"out/{model}", "--ctx", 0, "--json").json["summary"]["fit"]
    assert fit["projector"] and f"| {human_size(fit['total'])} |" in card.text


def test_a_reranker_is_served_as_one(gguf, llama, no_plot):
    checkpoint = save_bert_reranker(Path("Ranker"))
    done = gguf("quantize", checkpoint, "Q8_0", "--card", "--eval-chunks", 4, "-o", "out/")
    file, *options = server_options(done.out)
    with serving(llama, file, *options) as post:
        assert post("/v1/rerank", {"query": QUERY, "documents": DOCUMENTS})["results"]
    card = ModelCard.load("out/README.md")
    assert card.data.pipeline_tag == "text-ranking" and server_options(card.text)[1:] == options
    assert "Rank agreement" in card.text and "segment type" in card.text and "ollama create" not in done.out
    assert "This is a reranker" in (out := gguf("inspect", file).out) and "segment type" in out
    assert gguf("modelfile", file, status=1).failed_with("reranker", "--reranking")


def test_an_adapter_names_its_base(gguf, tiny_llama):
    save_adapter(Path("tuned"), tiny_llama)
    out = gguf("convert", "tuned", "--adapter", "-o", "a.gguf").out
    assert server_options(out) == ["BASE.gguf", "--lora", "a.gguf"] and "any file of Tiny-1M" in out
    assert (
        "14 matrices, at rank 4" in (out := gguf("inspect", "a.gguf").out) and "Belongs to    Tiny-1M" in out
    )
    assert gguf("modelfile", "a.gguf", status=1).failed_with("an adapter", "ADAPTER ")


def test_a_model_that_holds_its_prediction_layer_gets_no_modelfile(gguf, ollama, qwen3_5):
    _, text, _, draft = qwen3_5
    whole = save_with_layer_inside(text, draft, Path("whole.gguf").absolute())
    assert gguf("modelfile", whole, status=1).failed_with("holds its prediction layer")
    with pytest.raises(RuntimeError):
        ollama.generate(ollama.create_plain(whole), "Hello")


@pytest.mark.parametrize("with_processor", [True, False])
def test_a_model_in_memory_gets_its_projector(tiny_smolvlm, tmp_path, with_processor):
    checkpoint = tiny_smolvlm[0]
    tokenizer, mean = transformers.AutoTokenizer.from_pretrained(checkpoint), [0.4, 0.5, 0.6]
    if with_processor:
        images = AutoImageProcessor.from_pretrained(
            checkpoint, backend="pil", image_mean=(mean := [0.25] * 3)
        )
        tokenizer = transformers.Idefics3Processor(images, tokenizer)
    [projector] = ggufkit.convert_model(load_model(checkpoint), tmp_path, tokenizer=tokenizer).other_files
    assert metadata_of(projector.path)["clip.vision.image_mean"] == pytest.approx(mean)
