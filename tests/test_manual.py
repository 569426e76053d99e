"""The manual's examples run, on a tiny model, and its links lead somewhere."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from ggufkit.corpus.shipped import calibration_text, evaluation_text

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
# Synopses have brackets or FIRST_SHARD, and those with "./my-" need an adapter or a vision tower.
NOT_RUN = re.compile(r"\[|FIRST_SHARD|\./my-")
STAND_INS = {
    "MODEL": "hf",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "hf",
    "HuggingFaceTB/SmolVLM-256M-Instruct": "hf",
    "Qwen/Qwen3.5-4B": "hf",
    "my-model": "hf",
    "FILE": "model.gguf",
    "/scratch": "work",
}


def examples(page):
    lines = re.findall(r"^gguf (.*)", page.read_text("utf-8"), re.M)
    return [shlex.split(line) for line in lines if not NOT_RUN.search(line)]


@pytest.mark.slow
@pytest.mark.parametrize("page", [*filter(examples, PAGES)], ids=lambda page: page.name)
def test_the_examples_run(gguf, tiny_llama, tiny_gguf, page, monkeypatch, small_samples):
    shutil.copytree(tiny_llama, "hf")
    for name in ("model.gguf", "broken.gguf"):
        shutil.copy(tiny_gguf, name)
    Path("text.txt").write_text(calibration_text()[:150_000], "utf-8")
    Path("manual.txt").write_text(calibration_text()[:3000], "utf-8")
    Path("chats.jsonl").write_text('{"messages": [{"role": "user", "content": "Hello"}]}')
    Path("chatml.jinja").write_text("{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}")
    monkeypatch.setattr("ggufkit.corpus.shipped.evaluation_text", lambda: evaluation_text()[:3000])
    for words in examples(page):
        Path("new.gguf").unlink(missing_ok=True)
        gguf(*(STAND_INS.get(word, word) for word in words))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
