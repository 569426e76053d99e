"""`gguf coreml`, and what `inspect` and `verify` print of its folders."""

from pathlib import Path
from typing import Annotated, Any

import ggufkit
from ggufkit.cli import options
from ggufkit.cli.options import option
from ggufkit.cli.report import estimate_lines, shell_path, size_text
from ggufkit.cli.terminal import columns, show, show_json, showing_events
from ggufkit.runtime.units import human_size, plural

CORE_ML = "Core ML"  # the kind and the purpose of such a folder
UNTESTED = "Nothing that ggufkit does with Core ML has run on Apple hardware."


def coreml(
    model: options.Model,
    output: Annotated[str, option("-o --output DIR", "The folder to write.")],
    lut: Annotated[int, option("BITS", "Bits per weight: 4, 6 or 8. The head has at least 6.")] = 6,
    context: Annotated[int, option("--ctx N", "Tokens in the KV cache.", parser=options.token_count)] = 512,
    batch: Annotated[int, option("N", "Tokens that a prefill takes at once.")] = 64,
    max_chunk_size: Annotated[str, option("SIZE", "Of each package of layers. A Mac takes 1900M.")] = "950M",
    calibrate: Annotated[bool, option("--calibrate", "Weight the palettes by an imatrix.")] = False,
    effort: Annotated[str, option("fast|best", "best calibrates, and rounds with GPTQ and YAQA.")] = "fast",
    files: options.TextFiles = None,
    chunks: options.Chunks = None,
    encoding: options.Encoding = None,
    text_columns: options.Columns = None,
    only_my_text: Annotated[bool, option("--only-my-text", "Never mix the shipped text into -f.")] = False,
    allow_mismatch: Annotated[
        bool,
        option(
            "--allow-tokenizer-mismatch", "Go on although the folder will read other tokens than the source."
        ),
    ] = False,
    ignore_custom_code: options.IgnoreCustomCode = False,
    family: options.Family = None,
    revision: options.Revision = None,
    stream: options.Stream = False,
    base: options.Base = None,
    threads: options.Threads = None,
    max_memory: options.MaxMemory = None,
    device: options.Device = "auto",
    work_dir: options.WorkDir = None,
    dry_run: options.DryRun = False,
    force: options.Force = False,
    quiet: options.Quiet = False,
    as_json: options.Json = False,
) -> None:
    """Write a Llama, Qwen2.5 or Qwen3 model as Core ML packages for ANEMLL.

    It needs the extra [coreml]. Nothing that it writes has run on Apple hardware.

    \b
    Example:
      gguf coreml HuggingFaceTB/SmolLM2-135M-Instruct -o smol-coreml --lut 4 --effort best
    """
    text = ggufkit.Calibration(
        files=files or (), chunks=chunks, encoding=encoding, columns=text_columns, only_my_text=only_my_text
    )
    with showing_events(quiet) as on_event:
        result = ggufkit.export_coreml(
            model,
            output,
            lut=lut,
            context=context,
            batch=batch,
            max_chunk_size=max_chunk_size,
            calibrate=text if calibrate or text != ggufkit.Calibration() else False,
            effort=effort,
            vocabulary=ggufkit.VocabOptions(allow_mismatch=allow_mismatch),
            config=ggufkit.ConfigOptions(ignore_custom_code=ignore_custom_code, family=family),
            revision=revision,
            stream=stream,
            base=base,
            threads=threads,
            max_memory=max_memory,
            device=device,
            work_dir=work_dir,
            dry_run=dry_run,
            force=force,
            on_event=on_event,
        )
    if as_json:
        show_json(result)
    else:
        show(*_report(result))


def _report(result: "ggufkit.CoreMLFolder") -> list[str]:
    rows = [
        (
            package.path.name,
            human_size(package.size),
            f"LUT{package.lut}" if package.lut else "float16",
            "layers {} to {}".format(*package.layers) if package.layers else "",
        )
        for package in result.packages
    ]
    lines = [
        f"{'Wrote' if result.written else 'Would write'} {result.path}",
        f"  {size_text(result.size)}, context {result.context}, batch {result.batch}",
        f"  needs {result.oldest_system}, or later",
        *columns(rows, right=[1]),
        *estimate_lines(result.estimate),
        "",
    ]
    if result.compiled:
        lines += [f"Compiled into {result.compiled}. Load each function on this Mac with:"]
        lines += [f"  gguf verify {shell_path(result.compiled)}", ""]
    elif result.written:
        lines += [*mac_lines(result.path), ""]
    return [*lines, UNTESTED]


def mac_lines(folder: Path, is_compiled: bool = False) -> list[str]:
    source, compiled = shell_path(folder), shell_path(folder / "compiled")
    if is_compiled:
        return [
            "On a Mac, this loads each function by name, and says which fails:",
            f"  gguf verify {source}",
        ]
    return [
        "On a Mac, compile the packages into a folder of their own, and load each function by name:",
        f"  mkdir {compiled}",
        f"  cp {source}/meta.yaml {source}/*.json {compiled}",
        f'  for package in {source}/*.mlpackage; do xcrun coremlcompiler compile "$package" {compiled}; done',
        f"  gguf verify {compiled}",
    ]


def after_checks(result: "ggufkit.Verification") -> list[str]:
    is_compiled = not any(result.path.glob("*.mlpackage"))
    was_loaded = result.checks[-1].status != "not run"
    return [UNTESTED] if was_loaded else [*mac_lines(result.path, is_compiled), "", UNTESTED]


def folder_lines(summary: dict[str, Any]) -> list[str]:
    rows = [
        ("Kind", f"a Core ML folder for ANEMLL ({summary['form']})"),
        ("Size", size_text(summary["size"])),
    ]
    if meta := summary["meta"]:
        shape = "context {context_length}, batch {batch_size}, ".format(**meta) + plural(
            meta["num_chunks"], "chunk"
        )
        rows = [
            ("Name", meta["name"]),
            *rows,
            ("meta.yaml", f"{shape}, head in {meta['split_lm_head']} slices"),
        ]
    rows.append(("Oldest system", summary["oldest_system"]))
    lines = columns([row for row in rows if row[1]])
    if models := [
        (
            model["name"],
            human_size(model["size"]),
            ", ".join(f"LUT{bits}" for bits in model["lut_bits"]) or "no LUT",
            ", ".join(model["functions"]),
        )
        for model in summary["models"]
    ]:
        lines += ["", "Models", *columns(models, right=[1])]
    if summary["problems"]:
        lines += ["", "Problems", *(f"  {problem}" for problem in summary["problems"])]
    return [*lines, "", UNTESTED]
