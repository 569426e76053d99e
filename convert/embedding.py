"""Checkpoints that give embeddings. sentence-transformers makes one of a model of any family."""

from collections.abc import Iterable
from dataclasses import replace

from gguf import PoolingType

from ggufkit.families import all_families
from ggufkit.families.spec import Description, Family
from ggufkit.format.metadata import u32
from ggufkit.format.model import FLOAT_TYPES
from ggufkit.format.views import computed
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.checkpoint import Checkpoint
from ggufkit.sources.config import Config
from ggufkit.sources.dense import DENSE_FILES, dense_matrices, dense_sizes
from ggufkit.sources.pooling import MODULES, POOLING_FILES, has_module, read_pooling
from ggufkit.sources.reranker import is_classifier

_HEAD, _TIED = "output.weight", "tie_word_embeddings"
_CLASSIFIER = r"^(classifier|score)\."


def _has_modules(checkpoint: Checkpoint) -> bool:
    return checkpoint.repository.has(MODULES) or checkpoint.base.has(MODULES)


def embedding_family(checkpoint: Checkpoint, family: Family) -> Family:
    """sentence-transformers pools the encoder of an encoder-decoder model, and never loads its decoder."""
    if len(family.graph.stacks) == 1 or not _has_modules(checkpoint):
        return family
    if not has_module(checkpoint.folder_with(MODULES), "Pooling"):
        return family
    encoders = (other for other in all_families() if other.only_embeds)
    return next(encoder for encoder in encoders if encoder.model_type == family.model_type)


def stated_pooling(checkpoint: Checkpoint, family: Family, reporter: Reporter) -> PoolingType | None:
    if not _has_modules(checkpoint):
        return None
    checkpoint.fetch(POOLING_FILES)
    folder = checkpoint.folder_with(MODULES)
    if not (has_module(folder, "Pooling") or (family.only_embeds and not is_classifier(checkpoint.config))):
        return None
    return read_pooling(folder, reporter, has_dense=bool(family.dense))


def with_dense(
    description: Description, checkpoint: Checkpoint, family: Family, has_weights: bool, reporter: Reporter
) -> Description:
    """With the keys and matrices of the Dense modules. llama.cpp's embedding keeps the hidden size."""
    if not family.dense or not (sizes := dense_sizes(folder := checkpoint.folder_with(MODULES))):
        return description
    hidden = description.hparams["embedding_length"].data
    inputs, outputs = zip(*sizes, strict=True)
    if len(sizes) > len(family.dense) or (*inputs, hidden) != (hidden, *outputs):
        stated = " and ".join(f"{a:,} to {b:,}" for a, b in sizes)
        raise GgufkitError(
            f"{folder / MODULES} has Dense modules of {stated} values, "
            f"and llama.cpp runs at most {len(family.dense)}, from the hidden size of {hidden:,} back to it.",
            f"To convert the model without them and apply them yourself, remove them from {MODULES}.",
        )
    for name, size in zip(family.dense, sizes, strict=False):
        description |= {f"{name}_feat_in": u32(size[0]), f"{name}_feat_out": u32(size[1])}
    if not has_weights:
        return description
    checkpoint.fetch(DENSE_FILES)
    tensors = list(description.tensors)
    for name, size, matrix in zip(family.dense, sizes, dense_matrices(folder, reporter), strict=False):
        if matrix.type not in FLOAT_TYPES or not matrix.has_shape(size):
            raise GgufkitError(
                f"A Dense module in {folder} holds {matrix.type.name} values of the shape "
                f"{list(matrix.shape[::-1])}, and its config gives floats of {list(size[::-1])}."
            )
        tensors.append(replace(computed(matrix), name=f"{name}.weight"))
    return replace(description, tensors=tuple(tensors))


def assumed_pooling(
    family: Family, config: Config, classes: list[str], stored: Iterable[str], reporter: Reporter
) -> PoolingType | None:
    """For a model that cannot generate: an encoder, or one saved bare, as Qwen3Model, with no tied head."""
    bare = classes and all(name.endswith("Model") and "Head" not in name for name in classes)
    has_head = config.flag(_TIED, False) or any("lm_head." in name for name in stored)
    if not family.only_embeds and (has_head or not bare or len(family.graph.stacks) > 1):
        return None
    if family.dense:
        reporter.warn(
            f"The checkpoint has no {MODULES}. If the model has Dense modules, as EmbeddingGemma does, its "
            "embeddings will be wrong without them: copy that file and the modules' folders too."
        )
    say = reporter.note if family.only_embeds else reporter.warn
    say(
        f"The model {'gives' if family.only_embeds else 'has no output head, so it gives'} embeddings. No "
        f"{MODULES} names a pooling, so the file asks for the mean of the tokens, as sentence-transformers "
        "would. llama.cpp's --pooling chooses another."
    )
    return PoolingType.MEAN


def without_head(family: Family, classifies: bool = False) -> Family:
    """Embeddings are taken before the head. Where llama.cpp needs one, it repeats the token embedding."""
    family = (
        replace(family, left_out={_CLASSIFIER: "the classifier", **family.left_out}) if classifies else family
    )
    if family.only_embeds:
        return family
    weights = dict(family.weights)
    if (head := weights.pop(_HEAD, None)) and not head.optional:
        weights[_HEAD] = replace(weights["token_embd.weight"], role=head.role)
    unused = {r"^(lm_head|embed_out)\.weight$": "the output head, which only generating uses"}
    return replace(family, weights=weights, left_out={**family.left_out, **unused})
