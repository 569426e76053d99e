"""The function of `gguf coreml`."""

from dataclasses import replace

from ggufkit.api.errors import keyword_errors
from ggufkit.convert.options import ConfigOptions
from ggufkit.coreml.options import CoreMLOptions
from ggufkit.coreml.results import CoreMLFolder
from ggufkit.coreml.tools import require_coremltools
from ggufkit.pipeline.live_model import prepared
from ggufkit.pipeline.specs import Calibration, Compute, ModelSource, Source, StrPath
from ggufkit.runtime.paths import user_path
from ggufkit.runtime.progress import EventCallback, Reporter
from ggufkit.runtime.units import parse_size, parse_tokens
from ggufkit.storage.output import created_folder
from ggufkit.vocab.options import VocabOptions


@keyword_errors()
def export_coreml(
    model: ModelSource,
    output: StrPath,
    *,
    lut: int = 6,
    context: int | str = 512,
    batch: int = 64,
    max_chunk_size: int | str = "950M",
    calibrate: object = False,
    effort: str = "fast",
    vocabulary: VocabOptions | None = None,
    config: ConfigOptions | None = None,
    revision: str | None = None,
    stream: bool = False,
    base: StrPath | None = None,
    threads: int | None = None,
    max_memory: int | str | None = None,
    device: str = "auto",
    work_dir: StrPath | None = None,
    dry_run: bool = False,
    force: bool = False,
    tokenizer: object = None,
    on_event: EventCallback | None = None,
) -> CoreMLFolder:
    """Write a Llama, Qwen2.5 or Qwen3 model into the folder `output`, as Core ML packages for ANEMLL.

    `calibrate` is as in `quantize_model`, and weights the palettes. The `effort` "best" rounds with GPTQ.
    Nothing that this writes has run on Apple hardware.
    """
    effort, folder = effort.lower(), user_path(output)
    text = None if calibrate in (False, None) and effort == "fast" else Calibration.of(calibrate)
    options = CoreMLOptions(
        lut, parse_tokens(context), batch, parse_size(str(max_chunk_size)), effort, text, force
    )
    require_coremltools()
    from ggufkit.coreml.export import earlier_outputs, execute, plan_export, preview  # imports torch

    reporter, compute = Reporter(on_event), Compute.of(threads, max_memory, device, work_dir)
    earlier_outputs(folder, force or dry_run)
    given = Source(model, tokenizer, revision, base, vocabulary, config)
    with prepared(replace(given, headers_only=dry_run, stream=stream), compute, reporter) as source:
        if dry_run:
            return preview(plan_export(source, folder, options, compute, reporter))
        with created_folder(folder):
            return execute(plan_export(source, folder, options, compute, reporter), reporter)
