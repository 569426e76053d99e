"""A card's commands: those that download a file, and those that run it."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from ggufkit.format.model import DEPENDENT, Model
from ggufkit.publish.card.files import Row
from ggufkit.publish.card.markdown import code_block, escaped, fenced_block
from ggufkit.publish.hub_commands import Repository
from ggufkit.publish.launch import Launch
from ggufkit.publish.ollama.support import model_obstacle, projector_obstacle


@dataclass(frozen=True)
class Commands:
    """`model` is any of the files, and `projector_name` the name of `projector`'s."""

    model: Model
    repository: Repository
    projector: Model | None
    projector_name: str | None

    def for_example(self, row: Row) -> list[str]:
        blocks = []
        if not self.repository.name:
            blocks.append(f"Put this repository's name in place of `{self.repository.id}`.")
        if lines := self._from_hub(row):
            start = "Each of these downloads" if len(lines) > 1 else "This downloads"
            blocks += [f"{start} {escaped(row.name)} and runs it:", _shell(lines)]
        start = "Or download it into a folder" if lines else f"Download {escaped(row.name)}"
        blocks.append(f"{start} with `hf` (`pip install huggingface_hub`):")
        return [*blocks, _shell([self._download(row)]), *self._local(row), *self._in_ollama(row)]

    def for_others(self, rows: Sequence[Row]) -> list[str]:
        """Each file has its own lines, since a type's name does not always find the right one."""
        groups = ["\n".join([*self._from_hub(row), self._download(row)]) for row in rows]
        return ["### The other files", _shell(["\n\n".join(groups)])] if groups else []

    def _launch(self, row: Row) -> Launch:
        projector, draft = (name and _word(name) for name in (self.projector_name, row.draft))
        context = self.model.hparam("context_length")
        return Launch(_word(row.name), self.model.purpose, context, projector, draft)

    def _from_hub(self, row: Row) -> list[str]:
        if self.model.purpose in (*DEPENDENT, "encoder-decoder"):
            return []
        lines = self.repository.servers(row.name, row.file_type, self._launch(row))
        if name := self._ollama_name(row):
            lines.append(f"ollama run {name}" + " 'Your text'" * (self.model.purpose == "embedding"))
        return lines

    def _ollama_name(self, row: Row) -> str | None:
        if model_obstacle(self.model) or (self.projector and projector_obstacle(self.model, self.projector)):
            return None
        return self.repository.ollama_name(row.name, row.file_type)

    def _download(self, row: Row) -> str:
        return self.repository.download([name for name in (row.name, self.projector_name, row.draft) if name])

    def _local(self, row: Row) -> list[str]:
        model, file = self.model, _word(row.name)
        if model.purpose in ("projector", "draft"):
            own = {model.purpose: file}
            launch = Launch("MODEL.gguf", projector=own.get("projector"), draft=own.get("draft"))
            return [f"A {model.purpose} runs only with its text model:", code_block(launch.servers)]
        launch = self._launch(row)
        chats = model.purpose == "decoder" and "tokenizer.chat_template" in model.metadata
        program = "llama-embedding" if model.purpose == "embedding" else "llama-completion"
        first = f"llama-cli {launch.files}" if chats else f"{program} -m {file} -p 'Your text'"
        lines = {"reranker": launch.servers, "encoder-decoder": [first]}.get(model.purpose)
        blocks = ["Then run it in llama.cpp:", code_block(lines or [first, *launch.servers])]
        if model.purpose == "reranker":
            blocks.append('POST `{"query": ..., "documents": [...]}` to its `/v1/rerank`.')
        return blocks + launch.remarks

    def _in_ollama(self, row: Row) -> list[str]:
        """What to do where `ollama run hf.co/...` does not work."""
        model, file = self.model, _word(row.name)
        if model.purpose != "draft" and (obstacle := model_obstacle(model)):
            return [escaped(obstacle)]
        if model.purpose in (*DEPENDENT, "encoder-decoder") or self._ollama_name(row):
            return []
        advice = "Ollama cannot pull a file of this name. Download it, and then:"
        if row.shards > 1:
            advice = "Ollama cannot pull a model in shards. Download and merge them:"
        if self.projector and (obstacle := projector_obstacle(model, self.projector)):
            advice = (
                f"{escaped(obstacle)} So do not pull this repository with `ollama run hf.co/...`, which "
                "takes the projector too. Download the model's file, which runs there with text only:"
            )
        *merging, whole = (f"gguf merge {file} merged.gguf", "merged.gguf") if row.shards > 1 else (file,)
        lines = [*merging, f"gguf modelfile {whole} -o Modelfile", "ollama create my-model -f Modelfile"]
        return [advice, _shell(lines)]


def _word(name: str) -> str:
    return shlex.quote(f"./{name}")


def _shell(lines: Sequence[str]) -> str:
    return fenced_block("\n".join(lines), "sh")
