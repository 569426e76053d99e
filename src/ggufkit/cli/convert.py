"""`gguf convert`."""

from typing import Annotated

import typer

import ggufkit
from ggufkit.cli import options
from ggufkit.cli.options import option
from ggufkit.cli.report import report_model
from ggufkit.cli.terminal import show, showing_events


def _list_models(asked: bool) -> None:
    if asked:
        from ggufkit.families import all_families

        show(*dict.fromkeys(name for family in all_families() for name in family.classes))
        raise typer.Exit


def convert(
    model: options.Model,
    output: options.OutputPath = None,
    outtype: Annotated[
        str, option("TYPE", "f32, f16, bf16, q8_0, or auto for the checkpoint's 16-bit type.")
    ] = "auto",
    vocab_only: Annotated[bool, option("--vocab-only", "Write the vocabulary and no tensors.")] = False,
    mmproj: Annotated[
        bool | None,
        option("--mmproj/--no-mmproj", "Write only the projector, or none. [default: beside the model]"),
    ] = None,
    mtp: Annotated[
        bool | None,
        option("--mtp/--no-mtp", "Write only the prediction layers, or none. [default: beside the model]"),
    ] = None,
    adapter: Annotated[
        bool, option("--adapter", "Write a LoRA adapter as a file for --lora. [default: merge it]")
    ] = False,
    model_name: options.ModelName = None,
    split_max_size: options.SplitMaxSize = None,
    split_max_tensors: options.SplitMaxTensors = None,
    no_tensor_first_split: options.NoTensorFirstSplit = False,
    vocab_type: options.VocabType = None,
    pre: options.Pre = None,
    allow_mismatch: options.AllowMismatch = False,
    keep_context_length: options.KeepContextLength = False,
    ignore_custom_code: options.IgnoreCustomCode = False,
    family: options.Family = None,
    revision: options.Revision = None,
    stream: options.Stream = False,
    base: options.Base = None,
    threads: options.Threads = None,
    dry_run: options.DryRun = False,
    force: options.Force = False,
    quiet: options.Quiet = False,
    as_json: options.Json = False,
    list_models: Annotated[
        bool,
        option("--print-supported-models", "List the architectures.", callback=_list_models, is_eager=True),
    ] = False,
) -> None:
    """Convert a Hugging Face checkpoint to a GGUF file.

    \b
    Example:
      gguf convert HuggingFaceTB/SmolLM2-135M-Instruct --outtype f16
    """
    with showing_events(quiet) as on_event:
        result = ggufkit.convert_model(
            model,
            output,
            outtype=outtype,
            vocab_only=vocab_only,
            mmproj=mmproj,
            mtp=mtp,
            adapter=adapter,
            model_name=model_name,
            split_max_size=split_max_size,
            split_max_tensors=split_max_tensors,
            no_tensor_first_split=no_tensor_first_split,
            vocabulary=ggufkit.VocabOptions(vocab_type, pre, allow_mismatch),
            config=ggufkit.ConfigOptions(
                keep_context_length, ignore_custom_code or vocab_only, family=family
            ),
            revision=revision,
            stream=stream,
            base=base,
            threads=threads,
            dry_run=dry_run,
            force=force,
            on_event=on_event,
        )
    report_model(result, dry_run, as_json)
