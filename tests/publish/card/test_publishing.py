"""What reaches the Hub: this run's files, under a card that is right there, and nothing private."""

import shutil
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

from fixtures.hub_uploads import uploaded_by
from fixtures.readers import metadata_of
from ggufkit.evaluate import plot

CARD = ("--card", "--eval-chunks", 1)
TEMPLATE = "{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}{% endfor %}[assistant] "


@pytest.fixture(autouse=True)
def no_matplotlib(monkeypatch):
    monkeypatch.setattr(plot, "find_spec", lambda name: None)


def with_card(folder, *fields):
    (folder / "README.md").write_text("\n".join(["---", *fields, "---", ""]), "utf-8")
    return folder


@pytest.mark.slow
def test_the_upload_line_sends_exactly_this_runs_files(gguf, own_llama, tmp_path_factory):
    with_card(own_llama, "license: other", "license_name: mine", "license_link: ./LICENSE.txt")
    (own_llama / "chat_template.jinja").write_text(TEMPLATE)
    (own_llama / "LICENSE.txt").write_text("The terms.")
    # The run's own names hold wildcards, which must not match the third of these.
    for private in ("customers.csv", "old-Q8_0.gguf", "m1 x-Q8_0.gguf", "notes/README.md", "system"):
        Path(private).parent.mkdir(exist_ok=True)
        Path(private).write_text("private")
    done = gguf("quantize", own_llama, "Q8_0,Q4_0", "-o", "m[1] *-{FTYPE}.gguf", *CARD)
    sent = uploaded_by(done.out.splitlines()[-1], tmp_path_factory.mktemp("home"))
    names = ["README.md", "LICENSE.txt", "template", "params", "m[1] *-Q8_0.gguf", "m[1] *-Q4_0.gguf"]
    assert sent == {name: Path(name).read_bytes() for name in names}
    assert sent[ModelCard.load("README.md").data.license_link] == b"The terms."


@pytest.mark.slow
@pytest.mark.parametrize("link", ["LICENSE", "config.json", "../LICENSE", "LICENSE.md"])
def test_a_link_that_would_dangle_or_publish_another_file_is_left_out(gguf, own_llama, link):
    with_card(own_llama, "license: other", f"license_link: {link}")
    (own_llama.parent / "LICENSE").write_text("private")
    (own_llama / "LICENSE.md").symlink_to("../LICENSE")
    batch = gguf("quantize", own_llama, "Q8_0", *CARD, "-o", "out/", "--json").json
    assert {Path(path).stem for path in batch["uploads"]} == {"Tiny-1M-Q8_0", "README", "template", "params"}
    assert ModelCard.load("out/README.md").data.license_link is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "tags", "expected"),
    [
        ("text-generation", "transformers, vllm, lora, text-generation-inference, chat", "text-generation"),
        ("translation", "translation, text-generation, mlx, chat", "translation"),
        ("image-text-to-text", "multimodal, base_model:adapter:a/b, chat", "text-generation"),
    ],
)
def test_the_task_stays_and_other_loaders_tags_go(gguf, own_llama, task, tags, expected):
    with_card(own_llama, f"pipeline_tag: {task}", f"tags: [{tags}]")
    gguf("quantize", own_llama, "Q8_0", *CARD, "-o", "out/")
    data = ModelCard.load("out/README.md").data
    assert data.pipeline_tag == expected
    assert [tag for tag in data.tags if tag != "text-generation"] == ["gguf", "chat"]


def test_a_cards_local_paths_reach_no_file_and_become_no_address(gguf, own_llama):
    with_card(
        own_llama,
        r"base_model: C:\Users\minji\models\Base",
        r"datasets: [data/acme.jsonl, /home/minji/set, 'D:\minji\rows.csv', owner/public]",
        "tags: [/home/minji/run]",
        r"license_link: C:\Users\minji\LICENSE",
    )
    gguf("convert", own_llama, "--vocab-only", "-o", "v.gguf")
    keys = metadata_of("v.gguf")
    assert b"minji" not in Path("v.gguf").read_bytes()
    assert [keys[key] for key in keys if key.endswith("repo_url")] == [
        "https://huggingface.co/datasets/owner/public"
    ]
    assert (keys["general.base_model.0.name"], keys["general.dataset.0.name"]) == ("Base", "acme.jsonl")


@pytest.mark.slow
@pytest.mark.parametrize("scored", [(), ("--eval-file", "plain.txt"), ("--eval-file", "rows.csv")])
def test_the_texts_options_suit_the_card_too(gguf, tiny_gguf, scored):
    Path("rows.csv").write_text("q,a\n" + "Where is the café?,It is past the bridge.\n" * 9, "cp1252")
    Path("plain.txt").write_text("The café is past the bridge. " * 9, "cp1252")
    text = ("-f", "rows.csv", "--columns", "prompt=q,completion=a", "--encoding", "cp1252", "-c", 64)
    done = gguf("quantize", tiny_gguf, "Q8_0", *text, *scored, *CARD, "-o", "out/", "--json")
    assert done.json["evaluation"]["datasets"] == [scored[1] if scored else "ggufkit-evaluation-1"]
    assert ("rows.csv is calibration text too" in done.err) == ("rows.csv" in scored)


@pytest.mark.slow
def test_the_card_names_every_calibration_text(gguf, tiny_gguf, text_file):
    for name in ("first.txt", "second.txt"):
        shutil.copy(text_file, name)
    texts = ("-f", "first.txt", "-f", "second.txt", "-c", 64, "--chunks", 2)
    gguf("quantize", tiny_gguf, "Q8_0", *texts, *CARD, "-o", "out/")
    assert "calibrated on first.txt, second.txt" in Path("out/README.md").read_text("utf-8")
