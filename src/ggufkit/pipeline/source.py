"""Opening any form of MODEL."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from ggufkit.convert.options import MMPROJ, TEXT, ConfigOptions, ConvertOptions
from ggufkit.format.header import is_gguf
from ggufkit.format.metadata import string
from ggufkit.format.model import Model
from ggufkit.format.reader import read_model
from ggufkit.imatrix.formats import holds_imatrix
from ggufkit.pipeline.specs import Source, StrPath
from ggufkit.runtime.errors import GgufkitError, UsageError
from ggufkit.runtime.memory import return_freed_memory
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.hub.header import HubGguf, read_hub_model
from ggufkit.sources.location import HubFile, Repository, find, locate
from ggufkit.vocab.options import TOKENIZER_FILES, VocabOptions


def open_parts(source: Source, reporter: Reporter, takes_adapters: bool = False) -> dict[str, Model]:
    """By name. A GGUF file stands as the text model, whatever it is, and so does an unmerged adapter."""
    found = find(source.model, reporter, source.revision)
    if isinstance(found, Repository):
        parts = open_checkpoint(found, source, reporter)
    else:
        parts = _open_files(found, source, takes_adapters)
    if source.stream and not source.headers_only and not source.vocab_only and not source.adapter:
        _report_stream(parts[TEXT], reporter)
    return parts


def _report_stream(model: Model, reporter: Reporter) -> None:
    if model.origin:
        reporter.note(f"Streaming {model.origin.splitlines()[0]}.")
    else:
        reporter.note("The weights are on this machine already, so nothing is streamed.")


def is_from_gguf(model: Model) -> bool:
    """Whether it was read from a GGUF file, here or on the Hub, and not from a checkpoint."""
    return isinstance(model, HubGguf) or (bool(model.files) and is_gguf(model.files[0]))


def open_checkpoint(found: Repository, source: Source, reporter: Reporter) -> dict[str, Model]:
    from ggufkit.convert import parts  # imports every family
    from ggufkit.convert.lora.model import open_adapter
    from ggufkit.convert.renamed import with_advice
    from ggufkit.families import UnknownClassError
    from ggufkit.sources.checkpoint import read_checkpoint

    # A model's own code cannot change what its vocabulary is.
    config = source.config or ConfigOptions(ignore_custom_code=source.vocab_only)
    vocabulary = source.vocabulary or VocabOptions()
    options = ConvertOptions(source.model_name, source.vocab_only, vocabulary, config, source.parts)
    checkpoint = read_checkpoint(replace(found, family=config.family), source.base, merge=not source.adapter)
    checkpoint = replace(
        checkpoint,
        adapter=checkpoint.adapter and replace(checkpoint.adapter, headers_only=source.headers_only),
        headers_only=source.headers_only,
        streams=source.stream,
        in_memory=source.weights,
    )
    try:
        if source.adapter:
            return {TEXT: open_adapter(checkpoint, options, reporter)}
        opened = parts.open_parts(checkpoint, options, reporter)
    except UnknownClassError as error:
        raise with_advice(error, checkpoint) from None
    return_freed_memory()  # reading a large tokenizer leaves hundreds of megabytes of it
    if source.vocab_only or not (origin := checkpoint.origin):
        return opened
    return {name: _on_hub(part, origin) for name, part in opened.items()}


def _on_hub(part: Model, origin: str) -> Model:
    tensors = {name: replace(tensor, is_remote=True) for name, tensor in part.tensors.items()}
    return replace(part, tensors=tensors, origin=origin)


def open_model(source: Source, reporter: Reporter) -> Model:
    """For the jobs that need only the text model."""
    return open_parts(source, reporter)[TEXT]


def _open_files(file: Path | HubFile, source: Source, takes_adapters: bool) -> dict[str, Model]:
    """With the projector beside it, if that is needed."""
    parts, remote = source.parts, None
    if isinstance(file, HubFile) and (source.stream or source.headers_only) and not file.is_cached:
        remote = read_hub_model(file, reads_ahead=not source.headers_only)
        path = remote.files[0]
    else:
        path = file.fetch() if isinstance(file, HubFile) else file
    if TEXT not in parts.names:
        raise UsageError(f"--{parts.names[0]} applies to checkpoints, and {path} is a GGUF file.")
    model = _open_gguf(path, remote, source, takes_adapters)
    if MMPROJ not in parts.required and not parts.may_have_images:
        return {TEXT: model}
    from ggufkit.families.projectors.loading import as_loaded
    from ggufkit.pipeline.siblings import projector_beside

    if model.purpose == "projector":
        return {TEXT: as_loaded(model)}
    if projector := projector_beside(path, model):
        return {TEXT: model, MMPROJ: as_loaded(read_gguf_model(projector))}
    if MMPROJ in parts.required:
        raise GgufkitError(
            f"There is no projector of this model beside {path}.",
            "Put its mmproj file into the same folder, or start from the checkpoint.",
        )
    return {TEXT: model}


def _open_gguf(path: Path, remote: Model | None, source: Source, takes_adapters: bool) -> Model:
    if source.base or (source.vocabulary and (source.vocabulary.vocab_type or source.vocabulary.pre)):
        raise UsageError(f"--base, --vocab-type and --pre apply to checkpoints, and {path} is a GGUF file.")
    model = _require_model(remote or read_model(path), path)
    if model.purpose == "adapter" and (source.vocab_only or not takes_adapters):
        raise GgufkitError(
            f"{path} is a LoRA adapter, not a model: it has no tokenizer, and runs only with its base.",
            "Pass the folder that it was converted from, which is then merged into its base. "
            "For a smaller adapter, use `gguf convert --outtype q8_0`.",
        )
    if model.purpose == "projector" and source.vocab_only:
        raise GgufkitError(f"{path} is a projector, which has no tokenizer.", "Name its text model.")
    if source.adapter and model.purpose != "adapter":
        raise UsageError(f"--adapter takes a LoRA adapter, and {path} is a model.")
    if source.model_name:
        model.metadata["general.name"] = string(source.model_name)
    if source.vocab_only:
        return replace(model, tensors={})
    if not model.tensors:
        raise GgufkitError(f"{path} holds no tensors, only a vocabulary or other metadata.")
    return model


def read_gguf_model(path: Path) -> Model:
    return _require_model(read_model(path), path)


def _require_model(model: Model, path: Path) -> Model:
    if holds_imatrix(model):
        raise GgufkitError(f"{path} is an importance matrix, not a model.")
    if "general.architecture" not in model.metadata:
        raise GgufkitError(f"{path} is not a model: it has no general.architecture key.")
    return model


def locate_file(file: StrPath, reporter: Reporter) -> Path:
    """For the jobs that only a finished file can have."""
    source = locate(file, reporter)
    if isinstance(source, Repository):
        raise GgufkitError(
            f"{source} is a folder or a checkpoint, not a GGUF file.", "Make one with `gguf convert`."
        )
    return source


@contextmanager
def tokenizer_folder(repository: Repository, base: StrPath | None) -> Iterator[Path]:
    """The tokenizer's files: a checkpoint's, an adapter's over its base's, or a bare folder's."""
    from ggufkit.sources.checkpoint import read_checkpoint

    if any((repository.folder / name).exists() for name in ("config.json", "adapter_config.json")):
        with read_checkpoint(repository, base).tokenizer_folder(TOKENIZER_FILES) as folder:
            yield folder
    else:
        repository.fetch(TOKENIZER_FILES)
        yield repository.folder
