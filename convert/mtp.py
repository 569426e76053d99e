"""The draft: a checkpoint's multi-token prediction layer, as one lazy model for llama-server's -md."""

from collections.abc import Mapping

from ggufkit.convert.tensors import PREDICTION, StoredTensors, is_in_draft, map_table, report_left_out
from ggufkit.families import family_of_config
from ggufkit.families.layers.prediction import COUNT_KEY, MODULE, NORM
from ggufkit.families.spec import Family
from ggufkit.format.metadata import Metadata, u32
from ggufkit.format.model import Model, Tensor
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.checkpoint import Checkpoint

_LEFT_OUT = {
    rf"^{MODULE}\.layers\.[1-9]": "the later prediction layers, since llama.cpp runs only one",
    rf"^{MODULE}\.(embed_tokens|lm_head)\.": "the prediction layer's copies of the embedding or the head",
}


def open_draft(
    checkpoint: Checkpoint, weights: Mapping[str, Tensor], text: Model, is_required: bool, reporter: Reporter
) -> Model | None:
    """The text model is of use without it, so a layer that cannot be converted is only a warning."""
    family, own = family_of_config(checkpoint.config)[0].draft, _own_weights(checkpoint, weights)
    if family and own and text.purpose == "decoder":
        try:
            return _open_layer(checkpoint, family, own, text, reporter)
        except GgufkitError as error:
            if is_required:
                raise
            reporter.warn(f"Drafting will not work, because {PREDICTION} are left out. {error.message}")
    elif is_required:
        raise GgufkitError(
            f"{checkpoint.repository} has no prediction layer that a draft can be made of.",
            "Those of Qwen3.5 and 3.6 are supported. transformers drops them when it saves a model.",
        )
    else:
        report_no_draft(checkpoint, weights, reporter)
    return None


def report_no_draft(checkpoint: Checkpoint, weights: Mapping[str, Tensor], reporter: Reporter) -> None:
    if own := _own_weights(checkpoint, weights):
        report_left_out({PREDICTION: list(own.values())}, reporter)


def _own_weights(checkpoint: Checkpoint, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    family, _ = family_of_config(checkpoint.config)
    return {name: tensor for name, tensor in weights.items() if is_in_draft(family, name)}


def _open_layer(
    checkpoint: Checkpoint, family: Family, own: Mapping[str, Tensor], text: Model, reporter: Reporter
) -> Model:
    """llama.cpp wants the text model's keys, embedding, final norm and head here too, and shares none."""
    if checkpoint.is_mlx:
        raise GgufkitError("MLX may have added one to the prediction layer's norms, and does not record it.")
    if family_of_config(checkpoint.config)[1].flag("mtp_use_dedicated_embeddings", False):
        raise GgufkitError("A prediction layer with mtp_use_dedicated_embeddings is not supported.")
    layers = {"block_count": u32(text.hparam("block_count") + 1), COUNT_KEY: u32(1)}
    keys = {f"{text.architecture}.{key}": value for key, value in layers.items()}
    ends = {name: tensor for name, tensor in text.tensors.items() if name in family.weights}
    draft = Model(Metadata({**text.metadata, **keys}), ends, checkpoint.files)
    stored = StoredTensors(family, own)
    mapped = map_table(family, family.hparams(draft), stored)
    if NORM not in stored:  # llama.cpp would take the text model's in its place
        mapped.missing.append(NORM)
    unused = stored.unused(_LEFT_OUT)
    unused[None] = unused.pop(PREDICTION, [])
    report_left_out(mapped.checked(unused, checkpoint.config, "a prediction layer"), reporter)
    draft.tensors.update(mapped.tensors)
    if checkpoint.adapter and not any(
        is_in_draft(family, name) for name in checkpoint.adapter.weights.modules
    ):
        reporter.note(
            "The adapter leaves the prediction layer as the base has it. Drafting still gives the merged "
            "model's text, but fewer drafts may be accepted."
        )
    return draft
