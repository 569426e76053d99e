"""Whether a projector or a draft fits a text model, whoever made the files. Only headers are read.

llama.cpp compares no more than the embeddings' size. With any other misfit it runs, and answers nonsense.
"""

from dataclasses import dataclass

from ggufkit.families.projectors import projector_types
from ggufkit.families.projectors.spec import Modality
from ggufkit.format.metadata import ValueType
from ggufkit.format.model import DEPENDENT, PURPOSE_NAMES, Model
from ggufkit.runtime.errors import listing

_TOKENS = "tokenizer.ggml.tokens"
_QWEN_MARKERS = ("<|vision_start|>", "<|vision_end|>")
# In these, projection_dim is CLIP's own and says nothing of the text model.
_OLDEST_TYPES = ("", "mlp", "ldp", "ldpv2", "resampler", "adapter")


@dataclass(frozen=True)
class _Kind:
    """What llama.cpp's mtmd takes for granted about a projector type."""

    last: tuple[str, int]  # the tensor, and the dimension of it, that gives the embeddings' size
    markers: tuple[str, ...] = ()  # tokens that it puts around the embeddings
    architectures: tuple[str, ...] = ()  # for a tower that is only trained with these


_KINDS = {
    "gemma3": _Kind(("mm.input_projection.weight", 0), ("<start_of_image>", "<end_of_image>"), ("gemma3",)),
    "gemma4a": _Kind(("mm.a.input_projection.weight", 1), ("<|audio>", "<audio|>"), ("gemma4",)),
    "gemma4v": _Kind(("mm.input_projection.weight", 1), ("<|image>", "<image|>"), ("gemma4",)),
    "idefics3": _Kind(("mm.model.fc.weight", 1), ("<fake_token_around_image>",)),
    "lfm2": _Kind(("mm.2.weight", 1), ("<|image_start|>", "<|image_end|>"), ("lfm2", "lfm2moe")),
    "mlp": _Kind(("mm.2.weight", 1)),
    "pixtral": _Kind(("mm.2.weight", 1), ("[IMG_END]",)),
    "qwen2vl_merger": _Kind(("mm.2.weight", 1), _QWEN_MARKERS, ("qwen2vl",)),
    "qwen2.5vl_merger": _Kind(("mm.2.weight", 1), _QWEN_MARKERS, ("qwen2vl",)),
    "qwen3vl_merger": _Kind(
        ("mm.2.weight", 1), _QWEN_MARKERS, ("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe")
    ),
}


def output_size(projector: Model, modality: Modality) -> int | None:
    """The values that a tower gives for each token, without deepstack's. None if the file does not say."""
    name = projector_types(projector)[modality]
    if (kind := _KINDS.get(name)) and (last := projector.tensors.get(kind.last[0])):
        return (*last.shape, 1, 1)[kind.last[1]]
    return None if name in _OLDEST_TYPES else projector.hparam(f"{modality}.projection_dim") or None


def deepstack_count(projector: Model) -> int:
    """Qwen3-VL's tower also gives the embeddings of some inner layers, for as many of the text model's."""
    return len({name.split(".")[2] for name in projector.tensors if name.startswith("v.deepstack.")})


def projector_problems(text: Model, projector: Model) -> list[str]:
    if text.purpose in DEPENDENT:
        return [f"{PURPOSE_NAMES[text.purpose]} is not a text model"]
    problems, hidden_size = [], text.hparam("embedding_length")
    for modality, name in projector_types(projector).items():
        if (size := output_size(projector, modality)) not in (None, hidden_size):
            problems.append(
                f"its {modality} embeddings have {size:,} values, and the model takes {hidden_size:,}"
            )
        if not (kind := _KINDS.get(name)):
            continue
        if kind.architectures and text.architecture not in kind.architectures:
            fitting = " or ".join(kind.architectures)
            problems.append(f"a {name} projector goes with {fitting}, and the model is {text.architecture}")
    given, taken = deepstack_count(projector), text.hparam("n_deepstack_layers")
    if given != taken:
        problems.append(f"its deepstack layers number {given}, and the model's {taken}")
    return problems + marker_problems(text, projector)


def marker_problems(text: Model, projector: Model) -> list[str]:
    """llama.cpp spells most such markers in pieces, so the two may still run."""
    kinds = filter(None, map(_KINDS.get, projector_types(projector).values()))
    markers = [marker for kind in kinds for marker in kind.markers]
    if _TOKENS not in text.metadata:
        return []
    present = set(markers).intersection(text.metadata.array(_TOKENS, ValueType.STRING))
    missing = [marker for marker in markers if marker not in present]
    return [f"the model's vocabulary lacks the markers {listing(missing)}"] if missing else []


def draft_problems(text: Model, draft: Model) -> list[str]:
    """A prediction layer takes the model's hidden states, and proposes its tokens."""
    if draft.architecture != text.architecture:
        return [f"its architecture is {draft.architecture}, and the model's {text.architecture}"]
    problems = []
    ours, theirs = (model.hparam("embedding_length") for model in (draft, text))
    if ours != theirs:
        problems.append(f"its hidden size is {ours:,}, and the model's {theirs:,}")
    if draft.metadata.get(_TOKENS) != text.metadata.get(_TOKENS):
        problems.append("its vocabulary is not the model's")
    return problems
