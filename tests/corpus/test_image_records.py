"""Records that hold images, and the prompts that they give."""

import base64
import io
import json
import os
import re
import threading
from pathlib import Path

import datasets
import pytest
import trl
from PIL import Image

import ggufkit
from fixtures import tokenizers as make
from fixtures.projectors.idefics3 import save_smolvlm
from ggufkit.corpus.chats import encode_rendered
from ggufkit.corpus.chunks import cut_chunks
from ggufkit.corpus.image_samples import read_image_samples, render_sample, texts_beside
from ggufkit.corpus.samples import plain_text
from ggufkit.corpus.texts import read_texts
from ggufkit.format.metadata import Metadata, string
from ggufkit.format.model import Model
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.progress import Reporter
from ggufkit.verify.server import serving
from ggufkit.vocab.chat.template import TEMPLATE_KEY
from ggufkit.vocab.export.metadata import vocabulary_metadata
from ggufkit.vocab.llama_cpp.tokenizer import Tokenizer
from ggufkit.vocab.options import VocabOptions

TURNS = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
PARTS_ONLY = TURNS.replace("{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}")
WIDE, TALL = (6, 2), (2, 6)
SHOWN = ["[user]", WIDE, "What?[assistant]That."]


def png(size):
    Image.new("RGB", size, "red").save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def chat(*parts, **columns):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    reply = {"role": "assistant", "content": [{"type": "text", "text": "That."}]}
    return {"messages": [{"role": "user", "content": content}, reply], **columns}


def llava(question, **columns):
    turns = [{"from": "human", "value": question}, {"from": "gpt", "value": "That."}]
    return {"conversations": turns, **columns}


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    make.save_sentencepiece(folder := tmp_path_factory.mktemp("vocabulary"))
    made = vocabulary_metadata(folder, rows=None, model_name="a", options=VocabOptions(), reporter=Reporter())
    return {"general.architecture": string("llama"), "general.name": string("a")} | made


class Data:
    def __init__(self, folder, vocabulary):
        self.folder, self.vocabulary, self.events = folder, vocabulary, []
        self.reporter = Reporter(self.events.append)

    def model(self, template=TURNS):
        return Model(Metadata(self.vocabulary | {TEMPLATE_KEY: string(template)}), {})

    def file(self, *records):
        (self.folder / "chats.jsonl").write_text("\n".join(map(json.dumps, records)))
        return self.folder / "chats.jsonl"

    def read(self, source, folders=()):
        self.texts = read_texts([source], (), self.reporter, None)
        return read_image_samples(folders, self.texts, self.reporter)

    def prompts(self, source, template=TURNS):
        rendered = [
            render_sample(sample, self.model(template), self.reporter) for sample in self.read(source)
        ]
        return [[part if isinstance(part, str) else part.open().size for part in parts] for parts in rendered]


@pytest.fixture
def data(tmp_path, vocabulary):
    (tmp_path / "my images").mkdir()
    (tmp_path / "my images/wide.png").write_bytes(png(WIDE))
    (tmp_path / "tall.png").write_bytes(png(TALL))
    return Data(tmp_path, vocabulary)


def test_the_ways_to_hold_one_image(data):
    name, encoded = "my images/wide.png", base64.b64encode(png(WIDE)).decode()
    path = data.folder / name
    records = [
        chat({"type": "image"}, "What?", images=[name]),
        chat({"type": "image", "text": None, "index": 0}, "What?", image={"bytes": None, "path": name}),
        chat("What?", Image=name.replace("/", "\\")),
        *(chat({"type": "image", key: name}, "What?") for key in ("image", "path", "url")),
        *(
            chat({"type": "image", "image": at}, "What?")
            for at in (str(path), path.as_uri(), f"file://{path}")
        ),
        chat({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded}"}}, "What?"),
        chat({"type": "image", "base64": encoded}, "What?"),
        llava("<image>\nWhat?", image=name),
        llava("<image>What?", images=[name]),
        {"instruction": "<image>What?", "output": "That.", "images": [name]},
        {"question": "What?", "answer": "That.", "image": name},
    ]
    assert data.prompts(data.file(*records)) == [SHOWN] * len(records)
    assert not data.events


def test_images_keep_their_places(data):
    names = ["tall.png", "my images/wide.png"]
    source = data.file(
        llava("Is <image> like <image>?", images=names),
        chat("A", "B", {"type": "image", "path": names[1]}, "C", {"type": "image"}, images=names[:1]),
        {"prompt": "What?", "image": names[0]} | {"id": 1, "completion": None},
        {"text": "A tower.", "image": names[0]},
        {"caption": "A tower.", "image": names[0]},
    )
    tags, parts, unanswered, *captioned = data.prompts(source)
    assert tags == ["[user]Is ", TALL, " like ", WIDE, "?[assistant]That."]
    assert parts == ["[user]A\nB", WIDE, "C", TALL, "[assistant]That."]
    assert unanswered == ["[user]", TALL, "What?[assistant]"]
    assert [(prompt[1], prompt[2].partition("[assistant]")[2]) for prompt in captioned] == [
        (TALL, "A tower.")
    ] * 2


@pytest.mark.slow
@pytest.mark.parametrize("form", ["list", "generator", "dataset", "iterable", "frame", "parquet", "saved"])
def test_images_that_a_dataset_holds(data, form):
    rows = [chat({"type": "image", "text": None}, "What?", images=[Image.open(io.BytesIO(png(WIDE)))])] * 2
    table = datasets.Dataset.from_list(rows)
    table.to_parquet(data.folder / "a.parquet")
    table.save_to_disk(data.folder / "saved")
    sources = {"list": rows, "generator": iter(rows), "dataset": table, "frame": table.to_pandas()}
    sources |= {"iterable": table.to_iterable_dataset(), "parquet": data.folder / "a.parquet"}
    assert data.prompts(sources.get(form, data.folder / "saved")) == [SHOWN] * 2
    assert isinstance(table[0]["images"][0], Image.Image)


def test_a_pipe_is_read_once(data):
    os.mkfifo(pipe := data.folder / "pipe")
    line = json.dumps(llava("What?", image="my images/wide.png"))
    threading.Thread(target=pipe.write_text, args=[line], daemon=True).start()
    assert data.prompts(pipe) == [SHOWN]


def test_a_path_may_start_from_the_images_folder(data):
    source = data.file(llava("What?", image="wide.png"))
    with pytest.raises(GgufkitError, match=r"chats\.jsonl, line 1, names the image 'wide\.png'"):
        data.read(source)
    [sample] = data.read(source, [data.folder / "my images"])
    assert sample.record == (0, 0)


@pytest.mark.parametrize("form", ["dataset", "iterable", "list"])
def test_remote_images_are_left_out(data, monkeypatch, form):
    monkeypatch.setattr(
        datasets.Image, "decode_example", lambda *_, **__: pytest.fail("It would be fetched.")
    )
    rows = [llava("What?", image=f"{start}127.0.0.1/a.png") for start in ("http://", "file://", "//")]
    table = datasets.Dataset.from_list(rows).cast_column("image", datasets.Image())
    assert data.read({"dataset": table, "iterable": table.to_iterable_dataset(), "list": rows}[form]) == []
    [warning] = data.events
    assert "3 records of strings are left out, because remote images are never fetched" in warning.text


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (llava("<image><image>", image="tall.png"), "has 1 image, and its messages have places for 2"),
        (llava("<image>", image="chats.jsonl"), "is not an image"),
        (llava("<image>", image="my images"), "is not an image file"),
        (llava("<image>", image="a\0.png"), "is not found"),
        (llava("<image>", image=7), "no path, URL, bytes or PIL image"),
        (llava("<image>", image="data:image/png;base64,A"), "base64 is damaged"),
        (llava("<image>", image="data:image/png;base64,AAAA"), "image 1, is not an image"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_record_is_named(data, record, cause):
    with pytest.raises(GgufkitError, match=rf"chats\.jsonl, line 2\b.*{cause}"):
        data.read(data.file({"text": "Fine."}, record))


def test_a_column_named_image_may_hold_something_else(data):
    assert data.read(data.file(llava("Fix it.", image="ubuntu:24.04"), {"text": "A", "image": 7})) == []


def test_a_text_only_model_ignores_the_column_and_refuses_parts(data):
    def chunks(*records):
        texts = read_texts([data.file(*records)], (), data.reporter, None)
        return cut_chunks(texts, data.model(), data.reporter, size=64)

    assert chunks(llava("<image>What?", image="absent.png")) == chunks(llava("<image>What?"))
    with pytest.raises(
        GgufkitError, match=r"chats\.jsonl, line 1, has something other than text in message 1"
    ):
        chunks(chat({"type": "image"}, "What?", image="tall.png"))


def test_no_record_counts_twice(data):
    records = [llava("<image>\nOne?", image="tall.png"), chat({"type": "image", "url": "tall.png"}, "Two?")]
    samples = data.read(data.file(*records, llava("<image>\nThree?", image="tall.png"), {"text": "Four."}))
    [rest] = texts_beside(samples[:1], data.texts)
    assert [plain_text(s).split("\n")[0] for s in rest.samples] == ["User: Two?", "User: Three?", "Four."]
    assert cut_chunks([rest], data.model(), data.reporter, size=16)
    samples = data.read(data.file(*records))
    assert texts_beside(samples, data.texts) == []
    samples = data.read(data.file(*records, {"text": "More."}))
    assert [text.name for text in texts_beside(samples, data.texts)] == ["chats.jsonl"]


def test_an_image_given_as_text_gets_advice(data):
    with pytest.raises(GgufkitError, match=r"(?s)wide\.png is an image.*--images"):
        data.read(data.folder / "my images")


def test_templates_that_cannot_take_a_string(data):
    source = data.file(llava("What?", image="my images/wide.png"))
    assert data.prompts(source, PARTS_ONLY) == [SHOWN]
    assert data.prompts(source, "") == [[WIDE, "What?\nThat."]]
    assert not data.events
    assert data.prompts(source, "Nothing.") == [[WIDE, "What?\nThat."]]
    assert "line 1. The chat template leaves out the images" in data.events[0].text


@pytest.mark.parametrize(("template", "count"), [("{{ bos_token }}" + TURNS + "{{ eos_token }}", 1), ("", 0)])
def test_users_special_tokens_stay_text(data, template, count):
    tokenizer = Tokenizer(data.model().metadata)
    [bos], eos = tokenizer.prefix_ids(), tokenizer.eos_id
    question = f"Is {tokenizer.tokens[eos]} \ufdd1<__media__> here?"
    [[*before, _, after]] = data.prompts(data.file(llava(question, image="tall.png")), template)
    ids = [*encode_rendered("".join([*before, after]), tokenizer)]
    assert (ids.count(bos), ids.count(eos)) == (0, count)
    assert tokenizer.tokens[eos] in "".join(tokenizer.tokens[n] for n in ids[: len(ids) - count])


@pytest.mark.slow
def test_the_prompt_is_llama_servers(data, llama):
    file = ggufkit.convert_model(save_smolvlm(data.folder / "tiny"), data.folder / "tiny.gguf")
    # SmolVLM's template, which treats a string and a list of parts differently.
    template = Path(trl.__file__).with_name("chat_templates") / "smolvlm.jinja"
    options = ["--mmproj", file.other_files[0].path, "--chat-template-file", template]
    url = "data:image/png;base64," + base64.b64encode(png(WIDE)).decode()
    image = {"type": "image_url", "image_url": {"url": url}}
    record = {"messages": [*chat("A", "B", image, "C")["messages"], chat(image, image, "D")["messages"][0]]}
    with serving(str(llama.folder / "llama-server"), file.path, 1, *map(str, options)) as server:
        theirs = re.split(r"<__media\w*>", server.ask("/apply-template", record)["prompt"])
    [ours] = data.prompts(data.file(record), template.read_text())
    assert ours == [theirs[0], WIDE, theirs[1], WIDE, WIDE, theirs[3]] and not theirs[2]
