"""Cutting a package's files into short excerpts and conversations."""

import gzip
import html
import json
import re
import textwrap

SHORTEST, LONGEST = 600, 2000  # bytes, so that a chunk of 512 tokens holds a few


def _decoded(files):
    for name, data in files.items():
        yield (gzip.decompress(data) if name.endswith(".gz") else data).decode()


def _runs(paragraphs):
    """Consecutive paragraphs are joined. One that was seen before is left out, as licence headers are."""
    run = []
    for paragraph in dict.fromkeys(paragraphs):
        if not paragraph.strip() or len(paragraph.encode()) > LONGEST - SHORTEST:
            continue
        run.append(paragraph)
        if len((text := "\n\n".join(run)).encode()) >= SHORTEST:
            yield text
            run = []


def _paragraphs(files):
    return (part.strip("\n") for text in _decoded(files) for part in re.split(r"\n\s*\n", text))


def wrapped_text(files):
    """Prose whose lines were broken and indented for a terminal."""
    return _runs(" ".join(part.split()) for part in _paragraphs(files))


def source_text(files):
    return _runs(part for part in _paragraphs(files) if "Copyright" not in part)


def fortunes(files):
    return _runs(
        textwrap.dedent(re.sub(".\b", "", part)).strip()
        for text in _decoded(files)
        for part in re.split(r"(?m)^%\s*$", text)
    )


def _html_paragraphs(files):
    for text in _decoded(files):
        for part in re.findall(r"(?s)<p\b[^>]*>(.*?)</p>", text):
            yield " ".join(html.unescape(re.sub("<[^>]*>", "", part)).split())


def html_text(files):
    return _runs(part for part in _html_paragraphs(files) if not re.match("(Next|Previous|Up):", part))


def translated_html(files):
    """Only paragraphs that are mostly in another script: translations leave some in English."""
    return _runs(part for part in _html_paragraphs(files) if len(part.encode()) > 1.5 * len(part))


def _records(files):
    for name, text in zip(files, _decoded(files), strict=True):
        whole = name.endswith(".json") and text.startswith("[")
        yield from json.loads(text) if whole else map(json.loads, text.strip().split("\n"))


def documents(files):
    return _runs(line for record in _records(files) for line in record["text"].split("\n"))


def _chats(conversations):
    return (chat for chat in conversations if len(json.dumps(chat, ensure_ascii=False).encode()) <= LONGEST)


def _message(role, content):
    return {"role": role, "content": content}


def _calls(functions):
    calls = [{"type": "function", "function": function} for function in functions]
    return _message("assistant", "") | {"tool_calls": calls}


def _with_tools(messages, functions):
    return {"messages": messages, "tools": [{"type": "function", "function": each} for each in functions]}


def preferred_chats(files):
    return _chats({"messages": record["messages"]} for record in _records(files) if record["label"])


def first_requests(files):
    firsts = (record["messages"][0] for record in _records(files))
    return (
        {"messages": [first]} for first in firsts if first["role"] == "user" and len(first["content"]) <= 400
    )


def instructions(files):
    def messages(record):
        request = f"{record['instruction']}\n\n{record['input']}".strip()
        return [_message("user", request), _message("assistant", record["output"])]

    return _chats({"messages": messages(record)} for record in _records(files))


def sharegpt_calls(files):
    roles = {"human": "user", "gpt": "assistant", "observation": "tool"}

    def message(turn):
        if turn["from"] == "function_call":
            return _calls([json.loads(turn["value"])])
        return _message(roles[turn["from"]], turn["value"])

    return _chats(
        _with_tools([*map(message, record["conversations"])], json.loads(record["tools"]))
        for record in _records(files)
        if any(turn["from"] == "function_call" for turn in record["conversations"])
    )


def _first_accepted(value):
    """BFCL lists the accepted values of each argument, with "" for one that may be left out."""
    if isinstance(value, list):
        return [*map(_first_accepted, value)]
    if not isinstance(value, dict):
        return value
    firsts = {key: next(iter(each), "") if isinstance(each, list) else each for key, each in value.items()}
    return {key: _first_accepted(first) for key, first in firsts.items() if first != ""}


def bfcl_calls(files):
    records = [*_records(files)]
    answers = {record["id"]: record["ground_truth"] for record in records if "ground_truth" in record}

    def calls(record):
        return _calls(
            {"name": name, "arguments": _first_accepted(arguments)}
            for call in answers[record["id"]]
            for name, arguments in call.items()
        )

    return _chats(
        _with_tools([*record["question"][0], calls(record)], record["function"])
        for record in records
        if "question" in record and record["id"] in answers
    )
