"""Which files Ollama 0.24 runs, and why it does not run the others. Each case was tried.

Its own engine takes no separate projector, so a Modelfile with one sends the model to Ollama's copy of
llama.cpp, which is months older than build 9222.
"""

from ggufkit.families.config.ollama import NO_EMBEDDINGS
from ggufkit.families.projectors import projector_types
from ggufkit.format.model import Model

_OLLAMA = "Ollama 0.24"
_QWEN3_5 = ("qwen35", "qwen35moe")
_WORKING_TOWERS = ("gemma3", "idefics3", "pixtral")
_GEMMA3_PERIOD = 6
_NOT_LOADED = "does not load the model with a separate projector: its older llama.cpp"
_WITH_PROJECTOR = {
    **dict.fromkeys((*_QWEN3_5, "gemma4"), f"{_NOT_LOADED} lacks the architecture"),
    **dict.fromkeys(("lfm2", "lfm2moe"), f"{_NOT_LOADED} misses the tensor output_norm"),
    **dict.fromkeys(("qwen3vl", "qwen3vlmoe"), "crashes when this model runs with a separate projector"),
    "qwen2vl": "misreads this projector's images: its logits differ from llama.cpp's, and from run to run",
}
# These run in its own engine, which says "loras are not yet implemented".
_NO_ADAPTERS = (*_QWEN3_5, "qwen3", "qwen3moe", "gemma3", "gemma4", "mistral3", "gpt-oss")


def model_obstacle(model: Model) -> str | None:
    """Why it cannot run this text model at all."""
    architecture = model.architecture
    if model.purpose == "reranker":
        return f"{_OLLAMA} cannot run a reranker: it has no endpoint for scores."
    if model.purpose == "embedding" and architecture in NO_EMBEDDINGS:
        return f"{_OLLAMA} cannot run a {architecture} embedding model."
    if architecture == "modern-bert":
        return f"{_OLLAMA} does not know the architecture {architecture}."
    if architecture in _QWEN3_5 and model.hparam("nextn_predict_layers"):
        return f"{_OLLAMA} does not load a model that holds its prediction layer (MTP), as this one does."
    return None


def projector_obstacle(model: Model, projector: Model) -> str | None:
    """Why a Modelfile must not name this projector."""
    if cause := _WITH_PROJECTOR.get(model.architecture):
        return f"{_OLLAMA} {cause}."
    if untried := [name for name in projector_types(projector).values() if name not in _WORKING_TOWERS]:
        return f"{_OLLAMA} is not known to run a projector of the type {untried[0] or 'mlp'}."
    if model.architecture == "gemma3" and model.hparam("block_count") < _GEMMA3_PERIOD:
        return f"{_OLLAMA} crashes when a Gemma 3 of fewer than {_GEMMA3_PERIOD} layers has a projector."
    return None


def adapter_obstacle(adapter: Model) -> str | None:
    if adapter.architecture in _NO_ADAPTERS:
        return f"{_OLLAMA} applies no adapter to a {adapter.architecture} model."
    return None
