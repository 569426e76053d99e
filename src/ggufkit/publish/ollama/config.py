"""All that Ollama is told about a model, and its two forms: a Modelfile, and files on the Hub."""

import json
import math
from dataclasses import dataclass

from gguf import TokenType

from ggufkit.format.metadata import Metadata
from ggufkit.format.model import Model
from ggufkit.publish.ollama.chat import ChatConfig, ChatPlanner, quoted
from ggufkit.publish.ollama.template.jinja import ChatTemplate
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.progress import Reporter
from ggufkit.vocab.chat.template import TEMPLATE_KEY
from ggufkit.vocab.llama_cpp.vocab import LlamaVocab

_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
    "penalty_last_n": "repeat_last_n",
}
_WHOLE_NUMBERS = ("top_k", "repeat_last_n")
# Ollama's own engine runs these, and goes by the key alone. This is what it does without one.
_ADDS_BOS = dict.fromkeys(("gemma3", "lfm2", "lfm2moe", "mistral3", "qwen3", "qwen3moe"), True)
_ADDS_BOS |= {"gemma3n": True, "gemma4": False, "llama4": True}


@dataclass(frozen=True)
class OllamaConfig:
    chat: ChatConfig
    stops: tuple[str, ...]
    sampling: dict[str, float]

    def modelfile(self, *sources: str) -> str:
        """`sources` are the paths of the model, and of any projector."""
        if unnamed := [source for source in sources if "\n" in source or not quoted(source)]:
            raise GgufkitError(f"A Modelfile cannot name {unnamed[0]!r}.", "Give the file a plainer name.")
        chat = self.chat
        fields: list[tuple[str, str | None]] = [("FROM", source) for source in sources]
        fields += [("RENDERER", chat.renderer), ("PARSER", chat.parser), ("SYSTEM", chat.system)]
        fields += [("PARAMETER stop", stop) for stop in self.stops]
        fields += [(f"PARAMETER {name}", str(number)) for name, number in self.sampling.items()]
        lines = [f"{name} {quoted(text)}" for name, text in fields if text]
        if chat.template:
            lines.append(f'TEMPLATE """{chat.template}"""')
        return "\n".join([*lines, ""])


def ollama_config(
    metadata: Metadata, reporter: Reporter, think: bool = False, for_hub: bool = False
) -> OllamaConfig:
    purpose = Model(metadata, {}).purpose
    if purpose == "encoder-decoder":
        raise GgufkitError("Ollama cannot run an encoder-decoder model.", "Run it with llama-completion.")
    if purpose == "embedding":
        return OllamaConfig(ChatConfig(), (), {})
    vocabulary, architecture = LlamaVocab(metadata), metadata.scalar("general.architecture", str, "")
    stops, chat = _stop_tokens(vocabulary), ChatConfig("{{ .Prompt }}")
    if metadata.optional(TEMPLATE_KEY, str):
        template = ChatTemplate(metadata, _added_bos(architecture, vocabulary), think)
        chat = ChatPlanner(template, architecture, for_hub, reporter).plan(stops)
    else:
        reporter.note("The model has no chat template, so Ollama will give it each prompt as it is.")
    if architecture == "gemma4" and "tokenizer.ggml.merges" not in metadata:
        reporter.warn(
            "Ollama tokenizes Gemma 4 by its merges, and this file has none, so it will read other tokens. "
            "`gguf edit FILE --vocab-from MODEL -o COPY` adds them from the checkpoint."
        )
    if vocabulary.adds_eos:
        reporter.warn(
            "The file asks for an EOS token after every text, so Ollama will end each prompt with one. "
            "Give it a copy: `gguf edit FILE --set tokenizer.ggml.add_eos_token=false -o COPY`."
        )
    stops += [chat.stop] if chat.stop else []
    if unquotable := [stop for stop in stops if not quoted(stop)]:
        reporter.warn(f"A Modelfile cannot hold the stop string {unquotable[0]!r}.")
    return OllamaConfig(chat, tuple(filter(quoted, stops)), _sampling(metadata))


def hub_files(metadata: Metadata, reporter: Reporter) -> dict[str, str]:
    """The `template`, `system` and `params` that the Hub gives to `ollama run hf.co/OWNER/REPOSITORY`."""
    if Model(metadata, {}).purpose != "decoder":
        return {}
    try:
        config = ollama_config(metadata, reporter, for_hub=True)
    except GgufkitError as error:
        reporter.warn(f"No files for Ollama are written. {error.message}")
        return {}
    parameters = ({"stop": config.stops} if config.stops else {}) | config.sampling
    files = {"template": config.chat.template, "system": config.chat.system}
    files["params"] = json.dumps(parameters, indent=2) + "\n"
    return {name: text for name, text in files.items() if text}


def _stop_tokens(vocabulary: LlamaVocab) -> list[str]:
    """Those that llama.cpp stops at. Ollama's own engine knows only the EOS token of these.

    llama.cpp also stops at an ordinary token with a name such as </s>. As a string, that would cut HTML.
    """
    types = vocabulary.metadata.get("tokenizer.ggml.token_type")
    ordinary = {n for n in vocabulary.stop_ids if types and types.data[n] == TokenType.NORMAL}
    special = vocabulary.stop_ids - (ordinary - set(vocabulary.named_ids.values()))
    return [vocabulary.tokens[token_id] for token_id in sorted(special)]


def _added_bos(architecture: str, vocabulary: LlamaVocab) -> str:
    adds = vocabulary.adds_bos
    if architecture in _ADDS_BOS:
        adds = vocabulary.flag("add_bos_token", _ADDS_BOS[architecture])
    return vocabulary.tokens[vocabulary.named_ids["bos"]] if adds and "bos" in vocabulary.named_ids else ""


def _sampling(metadata: Metadata) -> dict[str, float]:
    """Ollama reads none of the file's keys, and it alone penalizes repetition by default."""
    settings: dict[str, float] = {"repeat_penalty": 1}
    for key, name in _SAMPLING.items():
        value = metadata.get(f"general.sampling.{key}")
        if value and isinstance(value.data, int | float) and math.isfinite(value.data):
            settings[name] = int(value.data) if name in _WHOLE_NUMBERS else float(f"{value.data:.6g}")
    return settings
