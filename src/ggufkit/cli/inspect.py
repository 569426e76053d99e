"""`gguf inspect`."""

from itertools import islice
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import ggufkit
from ggufkit.cli import options
from ggufkit.cli.coreml import CORE_ML, folder_lines
from ggufkit.cli.inspect_fit import comparison_lines, fit_lines
from ggufkit.cli.inspect_parts import part_rows
from ggufkit.cli.options import option
from ggufkit.cli.report import PURPOSE_NOTES, shape_text, size_text
from ggufkit.cli.terminal import columns, show, show_json, showing_events
from ggufkit.runtime.errors import UsageError
from ggufkit.runtime.units import human_count, human_size, plural

if TYPE_CHECKING:
    from ggufkit.pipeline.results import KeyInfo

_FILE_HELP = (
    "A GGUF file (a path or owner/repo:TYPE), an importance matrix or a Core ML folder. With --vram or "
    "--ctx, also several files, a folder or repository of them, or a checkpoint."
)
_SHOWN_ITEMS = 4
_SHOWN_CHARACTERS = 60
_VOCABULARIES = {"llama": "SentencePiece", "gpt2": "BPE", "t5": "Unigram", "bert": "WordPiece"}


def inspect(
    files: Annotated[list[str], Argument(metavar="FILE...", help=_FILE_HELP)],
    context: Annotated[
        int | None,
        option(
            "-c --ctx N",
            "Estimate the memory for N tokens, such as 16k; 0 for the trained context.",
            parser=options.token_count,
        ),
    ] = None,
    vram: Annotated[str | None, option("SIZE", "Find what fits in this much VRAM, such as 8GiB.")] = None,
    cache_type: options.CacheType = "f16",
    flash_attn: options.FlashAttention = True,
    slots: options.Slots = 1,
    tensors: Annotated[bool, option("--tensors", "List every tensor.")] = False,
    as_json: options.Json = False,
    json_array: Annotated[bool, option("--json-array", "With --json, include the values of arrays.")] = False,
    no_tensors: Annotated[bool, option("--no-tensors", "With --json, leave the tensors out.")] = False,
    data_offset: Annotated[bool, Option("--data-offset", hidden=True)] = False,
    data_alignment: Annotated[bool, Option("--data-alignment", hidden=True)] = False,
    quiet: options.Quiet = False,
) -> None:
    """Describe a model or an importance matrix, and tell whether a model fits on a GPU.

    \b
    Examples:
      gguf inspect SmolLM2-135M-Instruct-Q4_K_M.gguf --tensors
      gguf inspect bartowski/Meta-Llama-3-8B-Instruct-GGUF:Q4_K_M --ctx 8192 --vram 8GiB
      gguf inspect out/*.gguf --ctx 16k --vram 8GiB
      gguf inspect Qwen/Qwen3.5-4B --ctx 16k --vram 4GiB
    """
    from ggufkit.sources.location import names_a_repository

    question: dict[str, Any] = {"context": context, "vram": vram, "cache_type": cache_type, "slots": slots}
    question["flash_attention"] = flash_attn
    if len(files) > 1 or ((context, vram) != (None, None) and names_a_repository(files[0])):
        if tensors or data_offset or data_alignment:
            raise UsageError("--tensors, --data-offset and --data-alignment describe one GGUF file.")
        with showing_events(quiet) as on_event:
            comparison = ggufkit.compare_fit(files, on_event=on_event, **question)
        if as_json:
            show_json(comparison)
        else:
            show(*comparison_lines(comparison))
        return
    with showing_events(quiet) as on_event:
        info = ggufkit.inspect_file(files[0], on_event=on_event, **question)
    summary = info.summary
    if as_json:
        show_json(info.to_json(arrays=json_array, tensors=not no_tensors))
    elif summary["kind"] == CORE_ML:
        show(str(info.path), *folder_lines(summary))
    elif data_offset or data_alignment:
        show(str(summary.get("data_offset" if data_offset else "alignment", 0)))
    else:
        describe = _model_rows if summary["kind"] == "model" else _imatrix_rows
        show(str(info.path), *columns(describe(summary)))
        if "fit" in summary:  # the answer stays in view, without the long list of keys
            show("", *fit_lines(summary["fit"]))
        elif info.metadata:
            show("", "Metadata", *columns([_key_row(name, key) for name, key in info.metadata.items()]))
        if tensors:
            rows = [
                (name, shape_text(t.shape), t.type, human_size(t.size)) for name, t in info.tensors.items()
            ]
            show("", "Tensors", *columns(rows, right=[3]))


def _phrases(values: dict[str, Any], **templates: str) -> str:
    return ", ".join(template.format(values[key]) for key, template in templates.items() if values[key])


def _model_rows(summary: dict[str, Any]) -> list[tuple[str, str]]:
    shards = f" in {summary['shards']} shards" if summary["shards"] > 1 else ""
    sizes = {"layers": "{} layers", "context_length": "context of {}"}
    # A draft and an adapter have their model's keys, and not its layers.
    architecture = _phrases(summary, architecture="{}", **({} if summary["belongs_to"] else sizes))
    rows = [
        ("Name", _phrases(summary, name="{}")),
        ("Architecture", architecture),
        ("Use", PURPOSE_NOTES.get(summary["purpose"], "")),
        *part_rows(summary),
        ("Parameters", human_count(summary["parameters"])),
        ("Size", f"{size_text(summary['size'])}{shards}"),
        ("Type", _phrases(summary, file_type="{}", bits_per_weight="{:.2f} bits per weight")),
    ]
    types = [
        (name, plural(t["tensors"], "tensor"), human_size(t["size"]))
        for name, t in summary["tensor_types"].items()
    ]
    rows += [
        ("" if index else "Tensors", line)
        for index, line in enumerate(columns(types, right=[1, 2], indent=""))
    ]
    if vocabulary := summary["vocabulary"]:
        named = vocabulary | {"kind": _VOCABULARIES.get(vocabulary["model"], vocabulary["model"])}
        text = _phrases(
            named,
            kind="{}",
            tokens="{:,} tokens",
            merges="{:,} merges",
            pre="pre-tokenizer {}",
            chat_template="a chat template",
        )
        rows.append(("Vocabulary", text))
    provenance = summary["imatrix"] and _phrases(
        summary["imatrix"], file="{}", entries_count="{} entries", chunks_count="{} chunks", dataset="text {}"
    )
    return [row for row in rows if row[1]] + [("Imatrix", provenance or "none recorded")]


def _imatrix_rows(summary: dict[str, Any]) -> list[tuple[str, str]]:
    coverage = summary["expert_coverage"]
    experts = (
        "{experts:,} in all layers, {unreached:,} unreached, {thin:,} thin; median {median_tokens:,} tokens"
    )
    file_format = "GGUF" if summary["format"] == "gguf" else "legacy"
    return [
        ("Kind", f"importance matrix (imatrix), {file_format} format"),
        ("Size", human_size(summary["size"])),
        ("Entries", f"{summary['entries']:,}"),
        ("Chunks", _phrases(summary, chunks="{:,}", chunk_size="{:,} tokens each") or "not recorded"),
        ("Text", ", ".join(summary["datasets"]) or "not recorded"),
        ("Model", _phrases(summary, model_fingerprint="fingerprint {}") or "not recorded"),
        *([("Experts", experts.format(**coverage))] if coverage else []),
    ]


def _key_row(name: str, key: "KeyInfo") -> tuple[str, str, str]:
    if not key.item_types:
        return name, key.type.lower(), _short(key.value)
    items = [
        f'"{_short(item)}"' if isinstance(item, str) else _short(item)
        for item in islice(key.value, _SHOWN_ITEMS)
    ]
    more = ["..."] * (len(key.value) > _SHOWN_ITEMS)
    return name, f"{key.item_types[0].lower()}[{len(key.value)}]", ", ".join(items + more)


def _short(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.7g}"
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if len(text) <= _SHOWN_CHARACTERS:
        return text
    return f"{text[:_SHOWN_CHARACTERS]}... ({len(text):,} characters)"
