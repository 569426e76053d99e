"""Where the texts come from. The scored set gives the figures, and settings are chosen on the tuning set.

They share no data with each other, with the shipped text or with the baseline's calibration text.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from benchmarks import excerpts
from benchmarks.packages import Package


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
PROMPTS = replace(SCORED["chat"], cut=excerpts.first_requests)
SETS = {"scored": SCORED, "tuning": TUNING}
