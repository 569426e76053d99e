"""The commands that run what was written. They are read from the files, with those that are beside them."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ggufkit.cli.report import PURPOSE_NOTES, shell_path, shell_word
from ggufkit.format.model import Model
from ggufkit.format.reader import read_model
from ggufkit.pipeline.results import ModelFile
from ggufkit.pipeline.siblings import draft_beside, model_beside, projector_beside
from ggufkit.publish.launch import Launch
from ggufkit.publish.ollama.support import model_obstacle, projector_obstacle
from ggufkit.runtime.errors import GgufkitError

_T5_PROMPT = "translate English to German: The house is big."
_ANY_MODEL = "MODEL.gguf"


def ways_to_run(result: ModelFile) -> list[str]:
    with suppress(GgufkitError):  # a copied key of the wrong type must not fail a run that has succeeded
        model = read_model(result.path)
        if model.purpose == "adapter":
            return _with_base(result.path, model)
        if model.purpose in ("projector", "draft"):
            return _with_model(result.path, model)
        return _for_model(result, model)
    return []


def _for_model(result: ModelFile, model: Model) -> list[str]:
    file = shell_path(result.path)
    if model.purpose == "encoder-decoder":
        command = f"llama-completion -m {file} --temp 0 -p {shell_word(_T5_PROMPT)}"
        return ["", PURPOSE_NOTES[model.purpose], f"  {command}"]
    others = {other.purpose: other.path for other in result.other_files}
    projector = others.get("projector") or projector_beside(result.path, model)
    draft = others.get("draft") or draft_beside(result.path, model)
    parts = (shell_path(path) if path else None for path in (projector, draft))
    launch = Launch(file, model.purpose, model.hparam("context_length"), *parts)
    commands = [*_in_terminal(launch, result.has_chat_template), *launch.servers]
    lines = ["", "Run it in llama.cpp:", *(f"  {command}" for command in commands), *launch.remarks]
    if model.purpose == "reranker":
        lines.append('It then scores {"query": ..., "documents": [...]} at POST /v1/rerank.')
    if obstacle := model_obstacle(model):
        return [*lines, obstacle]
    if len(result.shards) > 1:
        return [*lines, "For Ollama, or another program that needs one file:", f"  gguf merge {file}"]
    name = re.sub(r"[^a-z0-9_.]+", "-", result.path.stem.lower()).strip("-._")[:80] or "model"
    obstacle = projector_obstacle(model, read_model(projector)) if projector else None
    return [
        *lines,
        "or in Ollama, with text only:" if obstacle else "or in Ollama:",
        f"  gguf modelfile {file} -o {name}.Modelfile",
        f"  ollama create {name} -f {name}.Modelfile",
        f"  ollama run {name}" + f" {shell_word('Hello world')}" * (model.purpose == "embedding"),
        *filter(None, [obstacle]),
    ]


def _in_terminal(launch: Launch, chats: bool) -> list[str]:
    if launch.purpose == "reranker":
        return []
    if launch.purpose == "embedding":
        return [f"llama-embedding -m {launch.model} -p {shell_word('Hello world')}"]
    if chats:
        return [f"llama-cli {launch.files}"]
    return [f"llama-completion -m {launch.model} -n 64 -p {shell_word('Once upon a time')}"]


def _with_model(path: Path, part: Model) -> list[str]:
    text = model_beside(path, part)
    launch, own = Launch(shell_path(text) if text else _ANY_MODEL), shell_path(path)
    launch = replace(launch, projector=own) if part.purpose == "projector" else replace(launch, draft=own)
    name = part.metadata.scalar("general.name", str, "its text model")
    where = "" if text else f", where {_ANY_MODEL} is any file of {name}"
    return ["", f"Run it with its text model in llama.cpp{where}:", f"  {launch.servers[0]}"]


def _with_base(path: Path, adapter: Model) -> list[str]:
    base = adapter.metadata.scalar("general.base_model.0.name", str, "its base model")
    # The option is a list, in which quotes keep a name with a comma whole.
    file = shell_word('"{}"'.format(str(path).replace('"', '""'))) if "," in str(path) else shell_path(path)
    return [
        "",
        f"Run it with its base in llama.cpp, where BASE.gguf is any file of {base}:",
        *(f"  {program} -m BASE.gguf --lora {file}" for program in ("llama-cli", "llama-server")),
    ]
