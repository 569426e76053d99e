"""Verifying a GGUF file, whoever made it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from ggufkit.convert.options import MMPROJ, MTP, ConfigOptions, ConvertOptions
from ggufkit.convert.renamed import closest_family
from ggufkit.convert.text import open_text_model
from ggufkit.families import UnknownClassError, family_named, family_of_config, name_of
from ggufkit.format.header import is_gguf, read_header
from ggufkit.format.model import Model
from ggufkit.format.reader import join_shards, read_shards
from ggufkit.imatrix.formats import holds_imatrix
from ggufkit.pipeline.results import Verification
from ggufkit.pipeline.siblings import parts_beside
from ggufkit.pipeline.source import locate_file, read_gguf_model, tokenizer_folder
from ggufkit.pipeline.specs import Compute, Source, StrPath
from ggufkit.pipeline.verify_adapter import verify_adapter
from ggufkit.pipeline.verify_draft import verify_draft, with_held_layer
from ggufkit.pipeline.verify_job import NO_SOURCE, VerifyJob
from ggufkit.pipeline.verify_projector import missing_projector, verify_projector
from ggufkit.runtime.checks import Check
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.checkpoint import read_checkpoint
from ggufkit.sources.location import Repository, locate
from ggufkit.verify.chat_reference import ChatReference, checkpoint_reference, file_reference
from ggufkit.verify.programs import LlamaPrograms
from ggufkit.verify.structure import LOADER_RULES, family_check, loader_check
from ggufkit.verify.values import ERRORS, scan_tensors
from ggufkit.vocab.checks.metadata import generates, vocabulary_checks
from ggufkit.vocab.checks.parity import compare
from ggufkit.vocab.checks.probes import PROBES
from ggufkit.vocab.export.chat import (
    NO_LEADING_SPACE,
    SPACE_PREFIX,
    chats_need_no_prefix,
    drop_prefix_of_chats,
)
from ggufkit.vocab.llama_cpp.tokenizer import Tokenizer
from ggufkit.vocab.options import VocabOptions
from ggufkit.vocab.readers.detect import read_source

_PARITY, _LOGITS = "token parity", "logits"
# The files that are not text models.
_BY_PURPOSE: dict[str, Callable[[VerifyJob], Verification]] = {
    "adapter": verify_adapter,
    "draft": verify_draft,
    "projector": verify_projector,
}
_AS_GIVEN = ConfigOptions(ignore_custom_code=True)


def verify(
    file: StrPath, source: Source, llama_cpp: Path | None, compute: Compute, reporter: Reporter
) -> Verification:
    """The source's model may be None."""
    programs, path = LlamaPrograms(llama_cpp), locate_file(file, reporter)
    origin = None if source.model is None else locate(source.model, reporter, source.revision)
    is_gguf(path)  # a file that cannot be read is an error, and only a damaged one is a finding
    try:
        headers = read_shards(read_header(path))
        model = join_shards(headers)
    except GgufkitError as error:
        rest = Check("all other checks", "not run", "the file cannot be opened")
        return Verification(path, (Check(LOADER_RULES, "failed", str(error)), rest))
    if holds_imatrix(model):
        raise GgufkitError(f"{path} is an importance matrix, not a model.", "`gguf inspect` describes it.")

    if isinstance(origin, Repository):
        origin = replace(origin, family=_family_of_source(origin, source, model))
    job = VerifyJob(path, headers, model, origin, source.base, programs, compute.threads, reporter)
    result = _BY_PURPOSE.get(model.purpose, _verify_text_model)(job)
    return replace(result, checks=(*result.checks, *_checks_beside(job)))


def _family_of_source(origin: Repository, source: Source, model: Model) -> str | None:
    """A source of an unknown class is taken for a family of the file's architecture, if one fits."""
    if source.config and source.config.family:
        return name_of(family_named(source.config.family))
    with suppress(GgufkitError):  # the checks report it
        checkpoint = read_checkpoint(replace(origin, reporter=Reporter()), source.base)
        try:
            family_of_config(checkpoint.config)
        except UnknownClassError:
            if match := closest_family(checkpoint, model.architecture):
                return name_of(match.family)
    return None


def _checks_beside(job: VerifyJob) -> list[Check]:
    """Those of a text model's projector and draft."""
    checks = []
    for name in (MMPROJ, MTP):
        siblings = parts_beside(job.path, job.model, name)
        if name == MMPROJ and not siblings and job.model.purpose == "decoder" and job.model.tensors:
            checks += missing_projector(job)
        for sibling in siblings[:1]:
            purpose = sibling.model.purpose
            if verify_part := _BY_PURPOSE.get(purpose):
                found = verify_part(job.beside(sibling.path)).checks
                checks += [replace(check, name=f"{purpose}: {check.name}") for check in found]
    return checks


def _verify_text_model(job: VerifyJob) -> Verification:
    path, headers, model, programs = job.path, job.headers, job.model, job.programs
    origin, base, threads, reporter = job.origin, job.base, job.threads, job.reporter
    checks = [loader_check(headers, model), family_check(model)]
    original, obstacle = _open_original(origin, base, model)
    scan = scan_tensors(model, original and with_held_layer(original, job), threads, reporter)
    finite, *errors = scan.checks
    checks += [finite, *vocabulary_checks(model.metadata, model.embedding_rows)]
    if origin is None:
        checks += [Check(name, "not run", NO_SOURCE) for name in (_PARITY, ERRORS, _LOGITS)]
    else:
        checks += [_parity_check(model, origin, base), *(errors or [Check(ERRORS, "not run", obstacle)])]
        if any(check.status == "failed" for check in checks[:3]):
            obstacle = "the file failed a check above, and cannot be run"
        checks.append(
            Check(_LOGITS, "not run", obstacle)
            if obstacle
            else _output_check(model, original, origin, base, threads)
        )
    checks += programs.checks(path, model, threads)
    checks += programs.chat_checks(path, model, partial(_chat_reference, model, origin, base), threads)
    return Verification(path, tuple(checks), model.purpose, scan.errors)


def _open_original(
    origin: Path | Repository | None, base: StrPath | None, model: Model
) -> tuple[Model | None, str]:
    """The source's tensors under their GGUF names, or why they cannot be had."""
    if origin is None or not model.tensors:
        return None, "the file has no tensors"
    if isinstance(origin, Path):
        return read_gguf_model(origin), ""
    try:
        # Notes on a conversion would mislead here, and parity has its own check.
        options = ConvertOptions(vocabulary=VocabOptions(allow_mismatch=True), config=_AS_GIVEN)
        return open_text_model(read_checkpoint(origin, base), options, Reporter()), ""
    except GgufkitError as error:
        return None, error.message


def _parity_check(model: Model, origin: Path | Repository, base: StrPath | None) -> Check:
    try:
        tokenizer = Tokenizer(model.metadata)
    except GgufkitError as error:
        return Check(_PARITY, "not run", error.message)
    encode = partial(tokenizer.encode, parse_special=True)
    if isinstance(origin, Repository):
        with tokenizer_folder(origin, base) as folder:
            source = read_source(folder)
        if generates(model.metadata) and not tokenizer.adds_eos:
            source.drop_eos()
        unprefixed = None if tokenizer.adds_bos else drop_prefix_of_chats(source, model.metadata)
        unspaced = model.metadata.optional(SPACE_PREFIX, bool) is False
        if unspaced := unspaced and chats_need_no_prefix(source, model.metadata):
            source.drop_space_prefix()
        parity = compare(source, encode, len(tokenizer))
        warnings = filter(None, (*parity.warnings, unprefixed, NO_LEADING_SPACE * unspaced))
        return replace(parity, warnings=tuple(warnings)).check(_PARITY)
    theirs = Tokenizer(read_gguf_model(origin).metadata)
    try:
        differing = [
            f"{text!r} is read differently"
            for text in PROBES
            if encode(text) != theirs.encode(text, parse_special=True)
        ]
    except GgufkitError as error:
        return Check(_PARITY, "not run", error.message)
    return Check.of(_PARITY, differing[:3], f"{len(PROBES)} probes equal {origin.name}")


def _chat_reference(
    model: Model, origin: Path | Repository | None, base: StrPath | None
) -> ChatReference | None:
    if isinstance(origin, Repository):
        with tokenizer_folder(origin, base) as folder:
            return checkpoint_reference(model.metadata, folder)
    theirs = origin and file_reference(read_gguf_model(origin).metadata, "the source")
    return theirs or file_reference(model.metadata)


def _output_check(
    model: Model, original: Model | None, origin: Path | Repository, base: StrPath | None, threads: int
) -> Check:
    if isinstance(origin, Path):
        return Check(_LOGITS, "not run", "transformers needs a checkpoint as the source, not a GGUF file")
    checkpoint = read_checkpoint(origin, base)
    if checkpoint.is_foreign_adapter:
        return Check(_LOGITS, "not run", "PEFT does not read this trainer's adapters as they were trained")
    if model.purpose == "reranker" and original:
        from ggufkit.pipeline.verify_scores import check_scores  # imports torch

        return check_scores(model, original, checkpoint, threads)
    from ggufkit.verify.reference import output_check  # imports torch

    return output_check(model, *checkpoint.reference_folders(), threads, checkpoint.config)
