"""Conversations as token ids, against transformers, and cut into chunks."""

import json
from datetime import datetime
from pathlib import Path

import datasets
import pytest
from transformers import PreTrainedTokenizerFast

from fixtures import tokenizers as make
from ggufkit.corpus.chats import ChatTemplate
from ggufkit.corpus.chunks import cut_chunks
from ggufkit.corpus.samples import Conversation
from ggufkit.corpus.shipped import calibration_samples, calibration_text
from ggufkit.corpus.texts import Text, read_texts
from ggufkit.format.metadata import Metadata, string
from ggufkit.format.model import Model
from ggufkit.runtime.progress import Reporter
from ggufkit.vocab.export.metadata import vocabulary_metadata
from ggufkit.vocab.llama_cpp.tokenizer import Tokenizer
from ggufkit.vocab.options import VocabOptions

TURNS = "{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}{% endfor %}"
PARTS = "{% for m in messages %}[{{ m.role }}] {{ m.content | map(attribute='text') | join }}{% endfor %}"
STRICT = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}{% endfor %}" + make.CHATML
)


def chat(*contents, roles=("user", "assistant")):
    turns = ({"role": role, "content": content} for role, content in zip(roles, contents, strict=False))
    return Conversation(tuple(turns), "line 1")


class Vocabulary:
    def __init__(self, folder, parse_special=False):
        made = vocabulary_metadata(
            folder, rows=None, model_name="tiny", options=VocabOptions(), reporter=Reporter()
        )
        metadata = Metadata({"general.architecture": string("llama"), "general.name": string("tiny")} | made)
        self.folder, self.tokenizer, self.events = folder, Tokenizer(metadata), []
        self.model, self.parse_special = Model(metadata, {}), parse_special

    def encode(self, conversation):
        return list(ChatTemplate(self.tokenizer, self.parse_special).encode(conversation))

    def theirs(self, *conversations):
        # AutoTokenizer would replace the pre-tokenizer of tokenizer.json with that of its class.
        reference = PreTrainedTokenizerFast.from_pretrained(self.folder)
        return [reference.apply_chat_template(list(c.messages), return_dict=False) for c in conversations]

    def chunks(self, *texts, **options):
        return cut_chunks(texts, self.model, Reporter(self.events.append), **options)

    def said(self, phrase):
        return sum(phrase in event.text for event in self.events)


@pytest.fixture
def vocabulary(tmp_path):
    def build(template=make.CHATML, save=make.save_byte_level_bpe, **options):
        save(tmp_path)
        make.update_json(tmp_path / "tokenizer_config.json", chat_template=template)
        return Vocabulary(tmp_path, **options)

    return build


def shipped_conversations():
    """Those without tool calls, which transformers drops under some templates."""
    chats = (sample for sample in calibration_samples() if isinstance(sample, Conversation))
    return [c for c in chats if not any(turn.get("tool_calls") for turn in c.messages)][:40]


@pytest.mark.slow
def test_smollm2_reads_the_shipped_conversations_as_in_transformers(download):
    made = Vocabulary(Path(download("HuggingFaceTB/SmolLM2-135M-Instruct", "*.json")))
    conversations = shipped_conversations()
    assert list(map(made.encode, conversations)) == made.theirs(*conversations)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("template", "save"),
    [
        (make.CHATML, make.save_byte_level_bpe),
        ("  {% if true %}\n" + make.CHATML + "{% endif %}", make.save_byte_level_bpe),
        ("\n" + make.CHATML, make.save_byte_level_bpe),
        ("{{ bos_token }}" + TURNS, make.save_sentencepiece_json),
    ],
    ids=["chatml", "indented", "blank line", "sentencepiece"],
)
def test_ids_are_those_of_transformers(vocabulary, template, save):
    made, conversations = vocabulary(template, save), shipped_conversations()
    assert list(map(made.encode, conversations)) == made.theirs(*conversations)


def test_tool_calls_reach_the_template(vocabulary):
    calls = [{"function": {"name": "weather", "arguments": {"city": "Busan"}}}]
    record = {"messages": [{"role": "user", "content": "Rain?"}, {"role": "assistant", "tool_calls": calls}]}
    [conversation] = read_texts([], [record], Reporter(), None)[0].samples
    made = vocabulary(make.CHATML + "{{ messages[-1].get('tool_calls') | tojson }}")
    assert "Busan" in "".join(map(made.tokenizer.text, made.encode(conversation)))
    assert "Busan" in conversation.transcript()


@pytest.mark.parametrize(
    "template",
    [make.CHATML, STRICT, PARTS, "{{ messages[2].get('tool_calls') | tojson }}" + make.CHATML],
    ids=["ignoring", "strict", "parts", "writing"],
)
def test_a_tool_call_is_kept_once_whatever_the_template(vocabulary, template):
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "forecast"}}]}
    opening = chat("Be brief.", "Rain?", roles=("system", "user")).messages
    made = vocabulary(template)
    text = "".join(map(made.tokenizer.text, made.encode(Conversation((*opening, call), "line 1"))))
    assert text.count('{"function": {"name": "forecast"}}') == 1


@pytest.mark.parametrize(
    "check", ["", "{% if messages[0].content is string %}{{ raise_exception('Not a list') }}{% endif %}"]
)
def test_a_template_that_takes_only_lists_of_parts_gets_them(vocabulary, check):
    made = vocabulary(check + PARTS)
    [ids] = made.chunks(Text("chat.jsonl", [chat("Hi", "Hello")]), size=512)
    assert "".join(map(made.tokenizer.text, ids)) == "[user] Hi[assistant] Hello"
    assert not made.said("transcripts")


@pytest.mark.parametrize("start", ["", "{{ bos_token }}", "{{ bos_token * 2 }}"])
def test_bos_is_never_doubled(vocabulary, start):
    made = vocabulary(start + TURNS, make.save_sentencepiece_json)
    conversation, bos = chat("Hello", "Yes"), made.tokenizer.bos_id
    ids = made.encode(conversation)
    assert ids[0] == bos and ids.count(bos) == 1
    # The second chunk would begin one token before the second conversation.
    size = len(ids) - 1
    chunks = made.chunks(Text("chat.jsonl", [conversation] * 9), size=size)
    assert chunks == [ids[:size]] * 9


@pytest.mark.parametrize(("parse_special", "ends"), [(False, 2), (True, 3)])
def test_a_quoted_control_token_does_not_end_the_turn(vocabulary, parse_special, ends):
    made, question = vocabulary(parse_special=parse_special), "What is <|im_end|> for?"
    ids = made.encode(chat(question, "It ends a turn."))
    assert ids.count(made.tokenizer.eos_id) == ends
    assert question in "".join(map(made.tokenizer.text, ids))


def test_a_refused_system_prompt_joins_the_first_message(vocabulary):
    made = vocabulary(STRICT)
    ours = made.encode(chat("Be brief.", "Hi", "Hello", roles=("system", "user", "assistant")))
    assert [ours] == made.theirs(chat("Be brief.\n\nHi", "Hello"))


def test_the_date_in_a_template_is_fixed(vocabulary):
    form = "%d %b %Y, %Y-%m-%d, %B %d"
    made = vocabulary("{% if strftime_now is defined %}{{ strftime_now('" + form + "') }}{% endif %}" + TURNS)
    text = "".join(map(made.tokenizer.text, made.encode(chat("Hi"))))
    assert text.startswith(datetime(2025, 1, 15).strftime(form) + "[user]")


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template, so chat.jsonl is read as plain transcripts"),
        ("{% for %}", "2 conversations of chat.jsonl, first at line 1"),
        (STRICT.replace("loop.index0", "loop.index"), "Roles must alternate"),
        ("{% for m in messages %}{{ m.value }}{% endfor %}", "leaves out the messages' text"),
    ],
    ids=["none", "broken", "refusing", "silent"],
)
def test_without_a_usable_template_a_transcript_is_read(vocabulary, template, message):
    made = vocabulary(template)
    [ids] = made.chunks(Text("chat.jsonl", [chat("Hi", "Hello")] * 2), size=512)
    text = "".join(map(made.tokenizer.text, ids))
    assert text.strip() == "User: Hi\nAssistant: Hello\n\nUser: Hi\nAssistant: Hello"
    assert made.said(message) == 1


def test_the_shipped_text_goes_through_the_template(vocabulary):
    made = vocabulary()
    [text] = read_texts([], (), Reporter(), None)
    first = made.chunks(text, size=512, limit=12)
    assert made.chunks(text, size=512, first=3, limit=9) == first[3:]
    start = "".join(made.tokenizer.text(token) for chunk in first for token in chunk)
    assert "<|im_start|>assistant\n" in start and "Assistant:" not in start
    assert made.events == []


def test_a_base_model_reads_the_shipped_text_as_plain_text(vocabulary):
    made = vocabulary(None)
    [text] = read_texts([], (), Reporter(), None)
    plain = Text("text.txt", [calibration_text()])
    assert made.chunks(text, size=512, limit=64) == made.chunks(plain, size=512, limit=64)
    assert made.events == []


def test_files_of_any_size_and_kind_share_a_limit_evenly(vocabulary):
    made = vocabulary()
    texts = [
        Text("long.txt", [make.ENGLISH * 9]),
        Text("chat.jsonl", shipped_conversations()),
        Text("short.txt", [make.KOREAN[:60]]),
    ]
    long, talk, short = (made.chunks(text, size=64) for text in texts)
    assert len(short) == 2
    turns = [long[0], talk[0], short[0], long[1], talk[1], short[1], long[2], talk[2], long[3], talk[3]]
    assert made.chunks(*texts, size=64, limit=10) == turns
    assert len(made.chunks(*texts, size=64)) == len(long) + len(talk) + len(short)
    assert not made.said("None of the chunks")
    made.chunks(*texts, size=64, limit=2)
    assert made.said("None of the chunks used comes from short.txt")


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def test_tools_reach_the_template_without_the_nulls_of_arrow(vocabulary, tmp_path):
    made = vocabulary(
        "{{ tools | tojson }}" + make.CHATML + "{{ messages[-1].tool_calls[0].function.arguments | tojson }}"
    )
    records = [
        {
            "messages": [
                {"role": "user", "content": "Go"},
                {
                    "role": "assistant",
                    "content": "",
                    "tool_calls": [{"function": {"arguments": {name: "부산"}}}],
                },
            ],
            "tools": [tool(name, **{name: {"type": "string"}})],
        }
        for name in ("city", "port")
    ]
    reference = PreTrainedTokenizerFast.from_pretrained(made.folder)
    theirs = [reference.apply_chat_template(r["messages"], r["tools"], return_dict=False) for r in records]
    (path := tmp_path / "tools.jsonl").write_text("\n".join(map(json.dumps, records)))
    data = datasets.Dataset.from_list(records)
    assert data[0]["tools"][0]["function"]["parameters"]["properties"]["port"] is None
    data.to_parquet(tmp_path / "nulls.parquet")
    # Recent versions store such columns as JSON.
    datasets.Dataset.from_json(str(path), cache_dir=str(tmp_path)).to_parquet(tmp_path / "loaded.parquet")
    as_strings = [record | {"tools": json.dumps(record["tools"])} for record in records]
    sources = [path, data, list(data), as_strings, *tmp_path.glob("*.parquet")]
    texts = read_texts(sources, (), Reporter(), None)
    assert [list(map(made.encode, text.samples)) for text in texts] == [theirs] * 6


@pytest.mark.parametrize(
    ("template", "save"),
    [
        (make.CHATML, make.save_byte_level_bpe),
        ("{{ bos_token }}" + TURNS, make.save_sentencepiece_json),
    ],
    ids=["chatml", "bos"],
)
def test_templated_records_have_the_ids_of_their_conversations(vocabulary, tmp_path, template, save):
    made, conversations = vocabulary(template, save), [chat("Hi", "Hello"), chat("Rain?", "No.")]
    reference = PreTrainedTokenizerFast.from_pretrained(made.folder)
    rendered = [reference.apply_chat_template(list(c.messages), tokenize=False) for c in conversations]
    expected = [token for ids in made.theirs(*conversations) for token in ids]
    for records in (
        rendered,
        [{"text": text} for text in rendered],
        [{"text": text.removeprefix("<s>" * (save is make.save_sentencepiece_json))} for text in rendered],
        [{"prompt": text[:20], "completion": text[20:]} for text in rendered],
    ):
        assert made.chunks(*read_texts([], records, Reporter(), None), size=512) == [expected]
    # As in llama-imatrix, they are characters in a plain text file. So is a marker that a document quotes.
    quote = f"The marker {reference.eos_token} ends a turn."
    (path := tmp_path / "chat.txt").write_text(rendered[0].rstrip())
    for source, text in ((path, rendered[0].rstrip()), ([quote], quote)):
        assert made.chunks(*read_texts([source], (), Reporter(), None), size=512) == [
            made.tokenizer.encode(text)
        ]
