"""A checkpoint opens as named parts. Each is one lazy model, which becomes one GGUF file."""

from ggufkit.convert.mmproj import open_projector
from ggufkit.convert.mtp import open_draft, report_no_draft
from ggufkit.convert.options import MMPROJ, MTP, TEXT, ConvertOptions
from ggufkit.convert.tensors import is_in_tower, report_left_out
from ggufkit.convert.text import open_text_model
from ggufkit.format.model import Model
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.checkpoint import Checkpoint


def open_parts(checkpoint: Checkpoint, options: ConvertOptions, reporter: Reporter) -> dict[str, Model]:
    """The text model, and those of the other parts that the options ask for."""
    parts, wanted = {TEXT: open_text_model(checkpoint, options, reporter)}, options.parts
    if options.vocab_only:
        return parts
    weights = checkpoint.weights()
    if MMPROJ in (*wanted.names, *wanted.required):
        if projector := open_projector(checkpoint, weights, parts[TEXT], MMPROJ in wanted.required, reporter):
            parts[MMPROJ] = projector
    elif MMPROJ in wanted.declined and (towers := [t for name, t in weights.items() if is_in_tower(name)]):
        report_left_out({"the projector": towers}, reporter)
    if MTP in wanted.names:
        if draft := open_draft(checkpoint, weights, parts[TEXT], MTP in wanted.required, reporter):
            parts[MTP] = draft
    elif MTP in wanted.declined:
        report_no_draft(checkpoint, weights, reporter)
    return parts
