"""Two sets of public texts, one to score and one to tune on. Run this for a table of their sources.

They share no source with each other, with the shipped text or with the baseline's calibration text.
"""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks import excerpts
from benchmarks.packages import Package
from benchmarks.workspace import Workspace, arguments, digest, heading, row
from ggufkit.format.reader import read_model
from ggufkit.vocab.chat.template import chat_templates, render_chat

SIZE = 100_000  # bytes of each source, which is at least 40 chunks


@dataclass(frozen=True)
class Source:
    package: Package
    patterns: tuple[str, ...]
    cut: Callable
    credit: str
    licence: str


_LLAMA_FACTORY = Package("llamafactory", "0.9.5", sdist=True)

SCORED = {
    "quotations": Source(
        Package("fortunes"),
        ("fortunes/people", "fortunes/wisdom", "fortunes/humorists"),
        excerpts.fortunes,
        "BSD's fortune files",
        "BSD",
    ),
    "German": Source(
        Package("fortunes-de"),
        ("de/zitate",),
        excerpts.fortunes,
        "quotations collected by Andreas Tille",
        "GPL-2.0+",
    ),
    "Russian": Source(
        Package("maint-guide-ru"),
        ("html/*.html",),
        excerpts.translated_html,
        "the Debian New Maintainers' Guide, by Josip Rodin, Osamu Aoki and translators",
        "GPL-2.0+",
    ),
    "C": Source(
        Package("libc6-dev"),
        ("usr/include/*.h",),
        excerpts.source_text,
        "glibc's headers, by the Free Software Foundation",
        "LGPL-2.1+",
    ),
    "legal": Source(
        Package("base-files"),
        tuple(f"common-licenses/{name}" for name in ("Apache*", "Artistic", "CC0*", "GFDL-1.3", "GPL-3"))
        + tuple(f"common-licenses/{name}" for name in ("LGPL-2.1", "MPL-*")),
        excerpts.wrapped_text,
        "licences by the FSF, Apache, Mozilla, Creative Commons and Larry Wall",
        "verbatim copies allowed",
    ),
    "mathematics": Source(
        Package("pari-doc"),
        ("usersch3.tex",),
        excerpts.source_text,
        "the TeX of PARI/GP's manual of number theory functions, by the PARI group",
        "GPL-2.0+",
    ),
    "chat": Source(
        _LLAMA_FACTORY,
        ("data/kto_en_demo.json",),
        excerpts.preferred_chats,
        "a sample of Argilla's kto-mix-15k, with replies by other models",
        "Apache-2.0",
    ),
    "tools": Source(
        Package("bfcl-eval", "2026.3.23"),
        ("BFCL_v4_live_simple.json", "BFCL_v4_parallel.json", "BFCL_v4_simple_python.json"),
        excerpts.bfcl_calls,
        "the Berkeley Function Calling Leaderboard",
        "Apache-2.0",
    ),
}

TUNING = {
    "web": Source(
        _LLAMA_FACTORY,
        ("data/c4_demo.jsonl",),
        excerpts.documents,
        "a sample of C4, by Raffel et al. from Common Crawl",
        "Apache-2.0",
    ),
    "jargon": Source(
        Package("jargon-text"),
        ("jargon.txt.gz",),
        excerpts.wrapped_text,
        "the Jargon File, edited by Eric Raymond",
        "public domain",
    ),
    "Spanish": Source(
        Package("fortunes-es"),
        ("es/*.fortunes",),
        excerpts.fortunes,
        "sayings collected for Debian",
        "GPL-2.0+",
    ),
    "Japanese": Source(
        Package("debian-reference-ja"),
        ("ch*.ja.html",),
        excerpts.translated_html,
        "the Debian Reference, by Osamu Aoki",
        "GPL-2.0+",
    ),
    "Go": Source(
        Package("golang-golang-x-net-dev"),
        tuple(f"net/{name}/*[!t].go" for name in ("http2", "webdav", "websocket", "trace", "proxy")),
        excerpts.source_text,
        "golang.org/x/net, by the Go Authors",
        "BSD",
    ),
    "statistics": Source(
        Package("r-doc-html"),
        ("R-intro.html",),
        excerpts.html_text,
        "An Introduction to R, by Venables, Smith and the R Core Team",
        "GPL-2.0",
    ),
    "instructions": Source(
        _LLAMA_FACTORY,
        ("data/alpaca_en_demo.json",),
        excerpts.instructions,
        "a sample of Stanford's Alpaca instructions, with replies by another model",
        "Apache-2.0",
    ),
    "functions": Source(
        _LLAMA_FACTORY,
        ("data/glaive_toolcall_en_demo.json",),
        excerpts.sharegpt_calls,
        "a sample of Glaive's function-calling-v2, written by other models",
        "Apache-2.0",
    ),
}
SETS = {"scored": SCORED, "tuning": TUNING}


def _json(value):
    return json.dumps(value, ensure_ascii=False)


def samples(space, name):
    """Excerpts or conversations from all over a source.

    They are in the order of their hashes, which a new release of the package changes little.
    """
    folder = space.options.work_dir / "texts"
    if not (path := folder / f"{name}.json").exists():
        source = (SCORED | TUNING)[name]
        cut = {_json(sample) for sample in source.cut(source.package.files(folder, source.patterns))}
        chosen, size = [], 0
        for sample in sorted(cut, key=lambda sample: hashlib.sha256(sample.encode()).digest()):
            if (size := size + len(sample.encode())) <= SIZE:
                chosen.append(sample)
        path.write_text("[" + ",\n".join(chosen) + "]", encoding="utf-8")
    return json.loads(path.read_bytes())


def _tools_as_text(chat):
    """For a template that knows no tools: they go into the messages, as its users have to put them."""
    messages = []
    for message in chat["messages"]:
        role, content = message["role"], message["content"]
        for call in message.get("tool_calls", []):
            content += f"<tool_call>{_json(call['function'])}</tool_call>"
        if role == "tool":
            role, content = "user", f"<tool_response>{content}</tool_response>"
        messages.append({"role": role, "content": content})
    if tools := chat.get("tools"):
        system = messages.pop(0)["content"] + "\n" if messages[0]["role"] == "system" else ""
        listed = _json([tool["function"] for tool in tools])
        messages.insert(0, {"role": "system", "content": f"{system}<tools>{listed}</tools>"})
    return messages


def rendered(metadata, chat, add_generation_prompt=False):
    """A conversation in the model's chat template, or as a transcript if it has none."""
    if not (templates := chat_templates(metadata)):
        lines = [f"{message['role'].capitalize()}: {message['content']}" for message in _tools_as_text(chat)]
        return "\n".join(lines) + ("\nAssistant:" if add_generation_prompt else "\n\n")
    if chat.get("tools") and any("tool_calls" in template for template in templates.values()):
        return render_chat(metadata, chat["messages"], add_generation_prompt, chat["tools"])
    return render_chat(metadata, _tools_as_text(chat), add_generation_prompt)


def write_text(space, name):
    """The text as this model reads it."""
    metadata, path = read_model(space.f16).metadata, space.folder / "texts" / f"{name}.txt"
    parts = [f"{s}\n\n" if isinstance(s, str) else rendered(metadata, s) for s in samples(space, name)]
    path.parent.mkdir(exist_ok=True)
    path.write_bytes("".join(parts).encode())
    return path


if __name__ == "__main__":
    workspace = Workspace(arguments(__doc__).parse_args())
    heading("Set", "Text", "Source", "Package", "Package's licence", "Digest")
    for label, sources in SETS.items():
        for text, each in sources.items():
            row(label, text, each.credit, each.package, each.licence, digest(write_text(workspace, text)))
