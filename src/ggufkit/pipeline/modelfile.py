"""A Modelfile for Ollama, from a GGUF file."""

import os
from contextlib import suppress
from pathlib import Path

from ggufkit.families import known_family
from ggufkit.families.config.ollama import warn_of_ollama
from ggufkit.format.model import DEPENDENT, PURPOSE_NAMES, Model
from ggufkit.pipeline.results import Modelfile
from ggufkit.pipeline.siblings import draft_beside, model_beside, projector_beside
from ggufkit.pipeline.source import locate_file, open_model, read_gguf_model
from ggufkit.pipeline.specs import Destination, Source, StrPath
from ggufkit.publish.ollama.config import ollama_config
from ggufkit.publish.ollama.support import adapter_obstacle, model_obstacle, projector_obstacle
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.progress import Reporter
from ggufkit.storage.output import Output, write_whole

_INSTEAD = {
    "reranker": "Run it with llama-server --reranking.",
    "embedding": "Run it with llama-server --embeddings.",
}


def modelfile_for(
    file: StrPath, destination: Destination | None, think: bool, reporter: Reporter
) -> Modelfile:
    source = locate_file(file, reporter)
    if (model := read_gguf_model(source)).purpose in DEPENDENT:
        raise _not_alone(source, model)
    model = open_model(Source(source), reporter)
    if (kind := model.metadata.scalar("general.type", str, "model")) != "model":
        raise GgufkitError(f"{source} is not a model that Ollama can run alone: its general.type is {kind}.")
    if len(model.files) > 1:
        raise GgufkitError(
            f"Ollama cannot read a set of shards, and {source} is the first of {len(model.files)}.",
            "Join them with `gguf merge`, and pass the file that it writes.",
        )
    if obstacle := model_obstacle(model):
        hint = _INSTEAD.get(
            model.purpose, "`gguf convert` on its checkpoint writes that layer beside the model."
        )
        raise GgufkitError(obstacle, hint)
    config, projector = ollama_config(model.metadata, reporter, think), _projector(source, model, reporter)
    if draft := draft_beside(source, model):
        reporter.note(f"Ollama 0.24 does not draft, so {draft.name} is left out.")
    with suppress(GgufkitError):  # a file that we cannot run may still run in Ollama
        if not projector and (family := known_family(model)):  # with one, it does not use its own engine
            warn_of_ollama(family.hparams(model), reporter)
    path = None
    if destination:
        path = destination.path / "Modelfile" if destination.is_folder else destination.path
    files = [source, *filter(None, [projector])]
    text, chat = config.modelfile(*(_as_seen_from(path, each) for each in files)), config.chat
    if destination and path:
        output = Output(path, files, destination.force)
        output.check()
        write_whole(output, text.encode())
    prompting = chat.template, chat.system, chat.renderer, chat.parser
    return Modelfile(text, path, *prompting, config.stops, config.sampling, chat.tools, projector)


def _projector(source: Path, model: Model, reporter: Reporter) -> Path | None:
    """The one beside the model, if Ollama runs the two together."""
    path = projector_beside(source, model) if model.purpose == "decoder" else None
    if path and (obstacle := projector_obstacle(model, read_gguf_model(path))):
        reporter.warn(
            f"{obstacle} So {path.name} is left out, and the model takes only text. "
            "`llama-server --mmproj` runs both."
        )
        return None
    return path


def _not_alone(path: Path, part: Model) -> GgufkitError:
    message = f"{path} is {PURPOSE_NAMES[part.purpose]}, not a model that Ollama can run alone."
    if part.purpose != "adapter":
        text = model_beside(path, part)
        use = "Ollama does not draft." if part.purpose == "draft" else "It is added where Ollama runs both."
        return GgufkitError(message, f"Name its text model{f', {text}' if text else ''}. {use}")
    if obstacle := adapter_obstacle(part):
        return GgufkitError(message, f"{obstacle} Merge it instead: `gguf convert` without --adapter.")
    base = part.metadata.scalar("general.base_model.0.name", str, "its base")
    return GgufkitError(
        message, f"Run `gguf modelfile` on a file of {base}, and add the line `ADAPTER {path.absolute()}`."
    )


def _as_seen_from(modelfile: Path | None, source: Path) -> str:
    """Relative for a file in or below the Modelfile's folder, so that the two can move together.

    Printed text may be saved anywhere. And Ollama works out `..` without looking at links.
    """
    whole = source.parent.resolve() / source.name
    if modelfile and whole.is_relative_to(folder := modelfile.parent.resolve()):
        return f"./{whole.relative_to(folder).as_posix()}"
    return os.fspath(whole)
