"""Training sets as trainers, spreadsheets and `datasets` save them."""

import bz2
import csv
import gzip
import io
import json
import sys
from pathlib import Path

import datasets
import pyarrow as pa
import pytest

from fixtures.readers import bytes_of
from ggufkit.runtime.errors import GgufkitError

SYSTEM, ASK, MORE, REPLY = "Be brief.", 'Translate; say "yes", or no.', "안녕\n\tTwo lines.", "Yes, é."


def turns(*contents, system=None):
    roles = ["user", "assistant"] * len(contents)
    messages = [{"role": role, "content": content} for role, content in zip(roles, contents, strict=False)]
    return [{"role": "system", "content": system}] * bool(system) + messages


CHAT = turns(ASK, REPLY)
ALPACA = [
    {"instruction": ASK, "input": MORE, "output": REPLY},
    {"instruction": ASK, "input": "", "output": "7"},
]
READ = [turns(f"{ASK}\n{MORE}", REPLY), turns(ASK, "7")]
LINES = "".join(json.dumps(record) + "\n" for record in ALPACA).encode()
SHAPES = {
    "alpaca": (ALPACA[0], READ[0]),
    "history": (
        {"instruction": ASK, "output": REPLY, "system": SYSTEM, "history": [["Hi", "Hello"]]},
        turns("Hi", "Hello", ASK, REPLY, system=SYSTEM),
    ),
    "completion": ({"prompt": ASK, "completion": REPLY}, CHAT),
    "completion lists": ({"prompt": CHAT[:1], "completion": CHAT[1:]}, CHAT),
    "preference": ({"prompt": ASK, "chosen": REPLY, "rejected": "No."}, CHAT),
    "preference lists": ({"prompt": CHAT[:1], "chosen": CHAT[1:], "rejected": turns("a", "b")[1:]}, CHAT),
    "implicit prompt": ({"chosen": CHAT, "rejected": turns(ASK, "No.")}, CHAT),
    "repeated prompt": ({"prompt": ASK, "chosen": CHAT, "rejected": turns(ASK, "No.")}, CHAT),
    "implicit strings": ({"chosen": "The sky is blue.", "rejected": "The sky is red."}, "The sky is blue."),
    "prompt only": ({"prompt": CHAT[:1], "solution": "x"}, CHAT[:1]),
    "sharegpt": ({"conversations": [{"from": "human", "value": ASK}, {"from": "gpt", "value": REPLY}]}, CHAT),
    "messages": ({"messages": CHAT, "id": 7}, CHAT),
    "text": ({"text": MORE, "instruction": ASK, "output": REPLY}, MORE),
    "number": ({"prompt": ASK, "completion": 7}, READ[1]),
}


def table(records, **options):
    cells = [{k: v if isinstance(v, str) else json.dumps(v) for k, v in record.items()} for record in records]
    writer = csv.DictWriter(text := io.StringIO(), list(records[0]), **options)
    writer.writeheader()
    writer.writerows(cells)
    return text.getvalue()


def saved(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_is_read_from_each_kind_of_source(samples, shape):
    record, expected = SHAPES[shape]
    data = datasets.Dataset.from_list([record] * 2)
    data.to_parquet("a.parquet")
    data.to_csv("numpy.csv")
    data.save_to_disk("disk")
    sources = [
        *(saved("a.jsonl", f"{json.dumps(record)}\n" * 2), saved("a.csv", table([record] * 2))),
        *("a.parquet", "numpy.csv", "disk", next(Path("disk").glob("*.arrow"))),
        *([record] * 2, data, data.to_iterable_dataset(), data.with_format("numpy"), data.to_pandas()),
    ]
    if shape == "history":  # numpy prints lists within lists as code, which is refused
        sources.remove("numpy.csv")
    assert [samples(source) for source in sources] == [[expected] * 2] * len(sources)
    assert samples.events == []


@pytest.mark.parametrize(
    "columns", [{"prompt": "Query", "completion": "reply"}, "instruction=query, output=Reply", "query,reply"]
)
def test_named_columns_win_over_usual_ones(samples, columns):
    records = [{"Query": ASK, "reply": REPLY, "text": "other", "output": "other"}]
    datasets.Dataset.from_list(records).to_parquet("a.parquet")
    for source in (records, saved("a.csv", table(records)), "a.parquet"):
        assert samples(source, columns=columns) == [CHAT]
        assert samples(source, columns="text=reply") == [REPLY]
        with pytest.raises(GgufkitError, match="have the columns qurey, reply"):
            samples(source, columns="qurey,reply")
    with pytest.raises(GgufkitError, match="the fields are messages, text, prompt"):
        samples(records, columns="request=prompt")


CLEAN = table(ALPACA, lineterminator="\n")
SPREADSHEETS = {
    "bom.csv": table(ALPACA).encode("utf-8-sig"),
    "CRLF.CSV": CLEAN.replace("\n", "\r\n"),
    "unicode.tsv": table(ALPACA, delimiter="\t").encode("utf-16"),
    "semicolons.csv": table(ALPACA, delimiter=";"),
    "declared.csv": "sep=|\r\n" + table(ALPACA, delimiter="|"),
    "spaced.csv": table(ALPACA, delimiter="|").replace("|", ", ").replace("Yes, é.", '"Yes, é."'),
    "quoted.csv": table(ALPACA, quoting=csv.QUOTE_ALL),
    "capitals.csv": CLEAN.replace("instruction,input,output", " Instruction ,INPUT,Output,,"),
    "title.csv": f"Training set, second try,\n,,\n\n{CLEAN},,\n\n",
    "joined.csv": "\ufeff".join(table([record]) for record in ALPACA),
    "a.csv.gz": gzip.compress(CLEAN.encode()),
    "a.jsonl.gz": gzip.compress(LINES.decode().encode("utf-16")),
    "a.json.bz2": bz2.compress(json.dumps(ALPACA, indent=2).encode()),
    "a.jsonl.zst": pa.compress(LINES, "zstd", asbytes=True),
    "nameless": LINES,
}


@pytest.mark.parametrize("name", SPREADSHEETS)
def test_how_a_table_was_saved_makes_no_difference(samples, name):
    assert samples(saved(name, SPREADSHEETS[name])) == READ


def test_long_records_and_a_single_column(samples):
    long = 'A "long" cell, 한글\n' * 40_000
    records = [{"text": long}, {"text": "a, b"}]
    for name, content in {
        "a.csv": table(records, delimiter=";"),
        "a.json": json.dumps(records),
        "a.jsonl": "\n".join(json.dumps(record, ensure_ascii=False) for record in records),
    }.items():
        assert samples(saved(name, content)) == [long, "a, b"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "request,reply\na,b\n", r"first row: request, reply(.|\n)*--columns(.|\n)*name it \.txt"),
        ("a.csv", CLEAN + "a,b,c, and more\n", "line 5, has 4 cells"),
        ("a.csv", CLEAN + 'a,"b,c\nd,e,f\n', "line 5, is not valid CSV"),
        ("a.csv", CLEAN + "2 rows in all\n", "line 5, has 1 cell,"),
        ("a.csv", "text,Text\na,b\n", "two columns named text"),
        ("a.csv", "prompt,completion\n,\n", "is empty"),
        ("a.parquet", "PAR1 and no more", "cannot be read as Parquet"),
        ("a.arrow", "not Arrow", r"a\.arrow cannot be read as Arrow"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.jsonl.gz", gzip.compress(LINES)[:-20], "cut short"),
        ("a.jsonl.gz", LINES, "Not a gzipped file"),
        ("a.json", json.dumps(ALPACA)[:-1], "line 1, is not valid JSON"),
        ("a.jsonl", LINES * 2000 + b"{broken\n" + LINES, "line 4001, is not valid JSON"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_an_error_is_named(samples, name, content, cause):
    with pytest.raises(GgufkitError, match=cause):
        samples(saved(name, content))


def test_a_folder_of_text_files(samples):
    for name in ("b/test.md", "a.txt", "README.md", ".git/x.txt", "logo.png"):
        saved(f"notes/{name}", f"This is {name}.\n")
    saved("notes/empty.txt", "")
    assert samples("notes/") == ["This is a.txt.", "This is b/test.md."]
    assert samples.name == "notes" and "logo.png" in samples.events[0].text


def test_calibration_takes_the_training_split_and_evaluation_another(samples):
    splits = datasets.DatasetDict(
        test=datasets.Dataset.from_dict({"text": ["held back"]}), train=datasets.Dataset.from_list(ALPACA)
    )
    splits.save_to_disk("disk", num_shards={"train": 2, "test": 1})
    saved("disk/train/cache-1.arrow", "left by map")
    saved("shards/README.md", "About the data.")
    splits["test"].to_parquet("shards/data/test-00000.parquet")
    for number in range(2):
        splits["train"].shard(2, number).to_parquet(f"shards/data/train-{number:05}.parquet")
    for source in ("disk", "shards", splits):
        assert samples(source) == READ
        assert samples(source, for_evaluation=True) == ["held back"]
    for folder in ("disk", "shards"):
        assert samples(f"{folder}:test") == ["held back"] and samples.name == f"{folder}:test"
        with pytest.raises(GgufkitError, match="no split named dev"):
            samples(f"{folder}:dev")


def test_without_the_extra_only_what_needs_it_is_refused(samples, monkeypatch):
    for module in ("datasets", "pyarrow"):
        monkeypatch.setitem(sys.modules, module, None)
    for name in ("bom.csv", "a.jsonl.gz"):
        assert samples(saved(name, SPREADSHEETS[name])) == READ
    for source in (saved("a.parquet", "PAR1"), "owner/name"):
        with pytest.raises(GgufkitError, match=r"ggufkit\[data\]"):
            samples(source)


@pytest.mark.slow
def test_the_commands_take_tables_and_record_every_name(gguf, tiny_gguf):
    saved("private/chat.jsonl", json.dumps({"messages": CHAT}))
    saved("private/chat.csv", table([{"q": ASK, "a": REPLY}]))
    saved("private/notes/a.txt", REPLY)
    for name, *options in (("jsonl",), ("csv", "--columns", "prompt=q,completion=a")):
        files = ("-f", Path(f"private/chat.{name}").absolute(), "-f", "private/notes", *options)
        made = gguf("imatrix", tiny_gguf, *files, "-o", f"{name}.gguf", "--json").json
        assert made["datasets"] == [f"chat.{name}", "notes"]
    assert bytes_of("csv.gguf") == bytes_of("jsonl.gguf")
    scored = gguf("eval", tiny_gguf, "--reference", tiny_gguf, *files, "--json").json
    assert scored["datasets"] == ["chat.csv", "notes"]
    assert gguf("imatrix", "no/model", "-f", "private/chat.csv", status=1).failed_with("--columns")


@pytest.mark.slow
def test_one_named_column_may_hold_messages(gguf, tiny_gguf):
    messages = [{"role": "user", "content": "Is it raining?"}, {"role": "assistant", "content": "Not yet."}]
    for column, options in (("messages", ()), ("chat", ("--columns", "chat"))):
        Path("rows.jsonl").write_text(json.dumps({column: messages}))
        gguf("imatrix", tiny_gguf, "-f", "rows.jsonl", *options, "-o", f"{column}.gguf")
    assert Path("chat.gguf").read_bytes() == Path("messages.gguf").read_bytes()
