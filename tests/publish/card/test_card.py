"""Model cards, as huggingface_hub and a Markdown parser read them."""

import hashlib
import shlex
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from fixtures.families.bert import save_bert
from fixtures.readers import folder_contents
from fixtures.shapes import settings, write_gguf
from ggufkit.evaluate import plot
from ggufkit.format.metadata import Metadata, string
from ggufkit.format.reader import read_model
from ggufkit.publish.card.files import Row
from ggufkit.publish.card.page import model_card
from ggufkit.runtime.units import human_size

CARD = ("--card", "--eval-chunks", 1, "-o", "out/")


def parsed(folder="out"):
    card = ModelCard.load(Path(folder) / "README.md")
    return card.data, MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(card.text)


def inline(tokens):
    return [child for token in tokens for child in token.children or ()]


def table_rows(tokens):
    rows = []
    for before, token in pairwise(tokens):
        if token.type == "tr_open":
            rows.append([])
        elif before.type in ("th_open", "td_open"):
            rows[-1].append("".join(child.content for child in token.children))
    return [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]


@pytest.mark.slow
def test_the_card_gives_sizes_checksums_and_the_divergence_that_eval_measures(gguf, llama, own_llama):
    fields = "license: mit\nlanguage: [no, ko]\nbase_model: a/parent\ntags: [onnx, chat]"
    (own_llama / "README.md").write_text(f"---\n{fields}\n---\n")
    origin = ("--override-kv", "general.source.repo_url=str:https://huggingface.co/owner/tiny")
    options = ("--calibrate", "-c", 64, "--chunks", 2, "--split-max-size", "1M", *origin)
    done = gguf("quantize", own_llama, "Q8_0,Q4_0", *options, *CARD)
    data, tokens = parsed()
    assert (data.license, data.language, data.tags) == ("mit", ["no", "ko"], ["gguf", "chat"])
    assert (data.base_model, data.base_model_relation) == ("owner/tiny", "quantized")

    rows = table_rows(tokens)
    files = [f"out/{row['File'].split()[0]}" for row in rows]
    scores = gguf("eval", *files, "--reference", own_llama, "--chunks", 1, "--json").json["files"]
    assert [row["Type"] for row in rows] == ["Q4_0", "Q8_0"] and "2 shards" in rows[1]["File"]
    for row, score in zip(rows, scores, strict=True):
        assert float(row["KL divergence"].split()[0]) == pytest.approx(score["divergence"], abs=1e-6)
        shards = Path("out").glob(f"*{row['Type']}*")
        assert row["Bytes"] == f"{sum(shard.stat().st_size for shard in shards):,}"

    command, checksums = (token.content for token in tokens if token.type == "code_block")
    assert "llama-server -hf USER/REPOSITORY:Q8_0" in commands(tokens) and "--repo" in done.out
    assert not any(line.startswith("ollama run") and "Q8_0" in line for line in commands(tokens))
    assert llama.complete(Path("out", shlex.split(command)[2]), "Hello").startswith("Hello")
    contents = folder_contents("out")
    stored = {name: hashlib.sha256(contents[name]).hexdigest() for name in contents if name.endswith(".gguf")}
    assert len(stored) == 4 and dict(line.split("  ")[::-1] for line in checksums.splitlines()) == stored
    (image,) = (token.attrs["src"] for token in inline(tokens) if token.type == "image")
    assert contents[image].startswith(b"\x89PNG")

    upload = shlex.split(done.out.splitlines()[-1])
    assert set(upload[6::2]) == {*stored, "README.md", image, "template", "params"}
    assert not any(str(own_llama.parent).encode() in data for data in contents.values())


@pytest.fixture
def no_matplotlib(monkeypatch):
    monkeypatch.setattr(plot, "find_spec", lambda name: None)


@pytest.mark.slow
def test_users_text_stays_text(gguf, tiny_gguf, text_file, no_matplotlib):
    name = "<img src=x> [a](b) *c* _d_ `e` ~~f~~ &amp; | \\\n---\n# g"
    text = Path("![t](u) <b>.txt")
    text.write_bytes(text_file.read_bytes())
    keys = {"general.name": name, "general.license": "mit\n---\nwidget: [x]"}
    options = [word for key, value in keys.items() for word in ("--override-kv", f"{key}=str:{value}")]
    file = "a|b) *c* [d]#.gguf"
    done = gguf("quantize", tiny_gguf, f"out/{file}", "Q8_0", *options, *CARD[:3], "--eval-file", text)
    assert "no plot" in done.err
    data, tokens = parsed()
    assert data.to_dict() == {"license": "mit --- widget: [x]", "tags": ["gguf"]}
    words = "".join(token.content for token in inline(tokens))
    assert words.count(name.replace("\n", " ")) == 2 and text.name in words
    assert {token.type for token in inline(tokens)} == {"text", "code_inline", "link_open", "link_close"}
    assert [unquote(token.attrs["href"]) for token in inline(tokens) if token.type == "link_open"] == [file]
    assert table_rows(tokens)[0]["File"] == file


@pytest.mark.slow
def test_only_an_untouched_card_of_ours_is_replaced_without_force(gguf, tiny_gguf, no_matplotlib):
    readme = Path("out/README.md")
    readme.parent.mkdir()
    readme.write_text("mine")
    assert gguf("quantize", tiny_gguf, "Q8_0", *CARD, status=1).failed_with(
        "README.md already exists", "--force"
    )
    assert folder_contents("out") == {"README.md": b"mine"}
    gguf("quantize", tiny_gguf, "Q8_0", *CARD, "--force")
    assert "Finished already" in gguf("quantize", tiny_gguf, "Q8_0,F16", *CARD).out
    assert len(table_rows(parsed()[1])) == 2
    assert "does not describe" in gguf("quantize", tiny_gguf, "Q8_0,BF16", "-o", "out/").err
    readme.write_bytes(edited := readme.read_bytes() + b"My own notes.\n")
    assert gguf("quantize", tiny_gguf, "Q8_0,F16", *CARD, status=1).failed_with("has changed")
    assert readme.read_bytes() == edited


def test_the_checkpoints_own_card_is_never_replaced(gguf, own_llama):
    (own_llama / "README.md").write_text("mine")
    assert gguf("quantize", own_llama, "Q8_0", "--card", "-o", own_llama, "--force", status=1).failed_with(
        "also an input"
    )


def test_a_model_that_cannot_be_scored_gets_a_card_that_says_so(gguf):
    write_gguf(Path("m.gguf"), "falcon", settings(), {"blk.0.attn_q.weight": np.ones((4, 32), np.float32)})
    assert "no KL divergence" in gguf("quantize", "m.gguf", "Q8_0", *CARD).err
    assert "KL divergence" not in table_rows(parsed()[1])[0]
    text = Path("out/README.md").read_text(encoding="utf-8")
    assert "not measured" in text and "was not scored" in text and "recommended" not in text


def commands(tokens):
    return [line for token in tokens if token.info == "sh" for line in token.content.splitlines() if line]


@pytest.mark.slow
def test_the_card_the_terminal_and_json_give_the_same_advice(gguf, tiny_llama, no_matplotlib):
    line = (
        "quantize",
        tiny_llama,
        "F32,Q4_0,BF16,Q8_0",
        *CARD,
        "--repo",
        "https://huggingface.co/me/Tiny-GGUF",
    )
    out, batch = gguf(*line).out, gguf(*line, "--json").json
    result, tokens = batch["evaluation"], parsed()[1]
    wide, _, exact, _ = result["files"]
    assert (wide["beaten_by"], exact["beaten_by"], batch["repo"]) == (exact["path"], None, "me/Tiny-GGUF")
    good = [file for file in result["files"] if file["divergence"] < 0.05]
    assert result["recommended"] == min(good, key=lambda file: file["size"])["path"]

    name, rows = Path(result["recommended"]).name, {row["Type"]: row for row in table_rows(tokens)}
    [chosen] = (row for row in rows.values() if "recommended" in row["Quality"])
    assert chosen["File"] == name and rows["F32"]["Quality"] == "excellent, beaten by BF16"
    assert tokens[4].content.startswith(f"**Take [{name}]") and f"\nTake {name} " in out
    assert "Leave out Tiny-1M-F32.gguf: it is beaten by Tiny-1M-BF16.gguf" in out
    assert f"llama-server -m out/{name}" in out and "hf upload me/Tiny-GGUF " in out and "--repo" not in out
    assert commands(tokens)[:3] == [
        f"llama-server -hf me/Tiny-GGUF:{chosen['Type']}",
        f"ollama run hf.co/me/Tiny-GGUF:{chosen['Type']}",
        f"hf download me/Tiny-GGUF {name} --local-dir .",
    ]
    assert len(set(commands(tokens))) == 12

    for row in rows.values():
        fit = gguf("inspect", f"out/{row['File']}", "--ctx", 0, "--json").json["summary"]["fit"]
        assert [row[key] for key in row if key.startswith("Memory")][-1] == human_size(fit["total"])


def test_it_says_how_each_file_was_made(tiny_gguf):
    model = read_model(tiny_gguf)
    keys = {"ggufkit.effort": string("best"), "quantize.imatrix.dataset": string("text.txt")}
    measured = replace(model, metadata=Metadata(model.metadata | keys))
    rows = [
        Row("a.gguf", "Q4_K_M", 1, 4, 1, "decoder", measured_types=True, is_example=True),
        Row("b.gguf", "Q6_K", 2, 6, 1, "decoder"),
        Row("c.gguf", "F32", 3, 32, 1, "decoder"),
    ]
    text = model_card({"c.gguf": model, "a.gguf": measured, "b.gguf": measured}, rows, {}, None, ())
    assert "All but c.gguf were calibrated on text.txt. All but c.gguf were rounded with GPTQ" in text
    assert "Each tensor's type in a.gguf was chosen by measurement" in text and "none is recommended" in text


@pytest.mark.slow
def test_an_embedding_model_gets_the_same_advice(gguf, no_matplotlib):
    out = gguf("quantize", save_bert(Path("Bert"), "mean_tokens"), "F32,F16,Q8_0", *CARD).out
    tokens = parsed()[1]
    first, *_, last = table_rows(tokens)
    assert "recommended" in first["Quality"] and "beaten by F16" in last["Quality"] and first["Cosine"]
    assert "least cosine" in out and "\nTake " in out and commands(tokens)[0].endswith(":Q8_0 --embeddings")
    assert "Prompt format" not in [token.content for token in tokens]
