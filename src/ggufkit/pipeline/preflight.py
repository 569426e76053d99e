"""The checks of `verify` that need no source or program, made before anything is written."""

from dataclasses import replace

from ggufkit.edit.chat_template import check_templates
from ggufkit.edit.keys import require_editable
from ggufkit.edit.loading import require_loadable
from ggufkit.format.metadata import Metadata
from ggufkit.format.model import Model, TensorType
from ggufkit.format.rules import is_half_norm, model_problems
from ggufkit.pipeline.source import is_from_gguf
from ggufkit.runtime.checks import Check
from ggufkit.runtime.errors import GgufkitError, problems_error
from ggufkit.runtime.progress import Reporter
from ggufkit.verify.structure import family_check
from ggufkit.vocab.checks.metadata import (
    CHAT_CHECKS,
    REPAIR,
    adds_second_bos,
    repaired_for_chat,
    vocabulary_checks,
)
from ggufkit.vocab.options import VocabOptions


def check_before_writing(
    source: Model, vocabulary: VocabOptions | None, keys: Metadata, reporter: Reporter
) -> Model:
    """The model to plan from: `source`, less the faults that have one right repair.

    A checkpoint is refused if llama.cpp would not load the result, or would read it otherwise than
    transformers. A fault that the source has itself is a warning: we do not add to it, and our tables may be
    older than a GGUF file. `keys` are overrides, which are checked as edits and left for the plan to apply.
    The plan itself holds its types to the loader's rules.
    """
    is_file = is_from_gguf(source)
    if is_file:
        source = replace(source, metadata=repaired_for_chat(source.metadata, reporter))
    result = replace(source, metadata=Metadata(source.metadata | keys))
    if keys:
        require_editable(keys, source.metadata)
        hint = "Leave that override out, and change the finished file with `gguf edit --allow-unchecked`."
        require_loadable(_as_planned(source), _as_planned(result), False, hint)
        check_templates(source.metadata, result.metadata, reporter)
    if model_problems(result.metadata, ()):
        return source  # the plan refuses it
    if not is_file:
        _check_conversion(source, result, vocabulary or VocabOptions(), reporter)
    if is_file or keys:
        warn_of_faults(result, reporter, before=source, only_new=not is_file)
    return source


def warn_of_faults(
    model: Model, reporter: Reporter, *, before: Model | None = None, only_new: bool = False
) -> None:
    """For a copy of a GGUF file. `before` is the model that an edit started from."""
    found = _findings(model)
    earlier = _findings(before) if found and before and before.metadata != model.metadata else found
    for check in found:
        if check not in earlier:
            reporter.warn(f"After this edit, {_clause(check)}.")
        elif not only_new:
            reporter.warn(f"In this model, {_clause(check)}.")


def _check_conversion(source: Model, result: Model, options: VocabOptions, reporter: Reporter) -> None:
    """Conversion has compared the tokens with their source, and said what it found. The rest is new."""
    if (family := family_check(source)).status == "failed":
        raise problems_error("llama.cpp would not load the result", family.detail.splitlines())
    found = [check for check in _findings(source) if check.name in CHAT_CHECKS]
    if found and result.metadata != source.metadata:  # an override may be the repair
        left = _findings(result)
        found = [check for check in found if check in left]
    if found and not options.allow_mismatch and adds_second_bos(result.metadata):
        raise GgufkitError(
            "BOS is doubled in llama.cpp, and not in transformers: the chat template writes whitespace "
            "before its own BOS, and the tokenizer adds another.",
            "Take that whitespace out of the template, or write it as it is with --allow-tokenizer-mismatch.",
        )
    for check in found:
        if "is not valid Jinja" in check.detail:  # conversion has met that already
            continue
        reporter.warn(f"In this model, {_clause(check).removesuffix(f'; {REPAIR}')}.")


def _findings(model: Model) -> list[Check]:
    kind = model.metadata.get("general.type")
    if "general.architecture" not in model.metadata or (kind and kind.plain() in ("adapter", "imatrix")):
        return []
    if problems := model_problems(model.metadata, ()):
        return [Check.of("loader's rules", problems)]
    checks = [family_check(model), *vocabulary_checks(model.metadata, model.embedding_rows)]
    return [check for check in checks if check.status in ("failed", "warning")]


def _clause(check: Check) -> str:
    return "; ".join(line.rstrip(".") for line in check.detail.splitlines())


def _as_planned(model: Model) -> Model:
    """Every plan stores norms as F32, so a file's 16-bit ones are no reason to refuse an override."""
    tensors = {
        name: replace(tensor, type=TensorType.F32) if is_half_norm(tensor) else tensor
        for name, tensor in model.tensors.items()
    }
    return replace(model, tensors=tensors)
