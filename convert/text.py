"""The text model: a checkpoint's config, tokenizer, model card and weights, as one lazy model."""

from ggufkit.convert.custom_code import check_custom_code
from ggufkit.convert.embedding import (
    assumed_pooling,
    embedding_family,
    stated_pooling,
    with_dense,
    without_head,
)
from ggufkit.convert.general import general_metadata
from ggufkit.convert.naming import default_name
from ggufkit.convert.options import ConvertOptions
from ggufkit.convert.reranker import find_reranker
from ggufkit.convert.tensors import StoredTensors, embedding_rows, is_in_tower, map_tensors
from ggufkit.families import family_of_config
from ggufkit.families.bert import segment_warning
from ggufkit.families.config.context import claim_context
from ggufkit.families.config.ollama import warn_of_ollama
from ggufkit.format.metadata import Metadata, string, u32
from ggufkit.format.model import Model
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.checkpoint import Checkpoint
from ggufkit.sources.reranker import is_classifier
from ggufkit.vocab.export.metadata import vocabulary_metadata
from ggufkit.vocab.options import TOKENIZER_FILES


def open_text_model(checkpoint: Checkpoint, options: ConvertOptions, reporter: Reporter) -> Model:
    """All is checked from headers alone. Matrices keep their stored type, and vectors become F32."""
    family, config = family_of_config(checkpoint.config)
    family = embedding_family(checkpoint, family)
    check_custom_code(checkpoint.config, config, family, options.config.ignore_custom_code, reporter)
    description = family.describe(config, reporter)
    description = claim_context(config, description, options.config.keep_context_length, reporter)
    pooling = stated_pooling(checkpoint, family, reporter)
    reranker = None if pooling else find_reranker(checkpoint, family, config, reporter)
    description = with_dense(description, checkpoint, family, not options.vocab_only, reporter)
    weights = {} if options.vocab_only else checkpoint.weights()
    weights = {name: tensor for name, tensor in weights.items() if not is_in_tower(name)}
    classes = [] if options.vocab_only else checkpoint.config.texts("architectures")
    if reranker:
        family, description = reranker.with_classifier(family, config), description | reranker.keys
    elif pooling := pooling or assumed_pooling(family, config, classes, weights, reporter):
        family = without_head(family, is_classifier(checkpoint.config))
        description |= {"pooling_type": u32(pooling)}
    stored = StoredTensors(family, weights)
    name = options.name or default_name(checkpoint)
    architecture = {"general.architecture": string(family.architecture)}
    own_keys = {f"{family.architecture}.{key}": value for key, value in description.hparams.items()}
    metadata = Metadata(architecture | own_keys)
    hparams = family.hparams(Model(metadata, {}))

    rows = embedding_rows(family, stored, hparams) or checkpoint.vocab_size()
    with checkpoint.tokenizer_folder(TOKENIZER_FILES) as folder:
        tokenizer = vocabulary_metadata(
            folder,
            rows=rows,
            model_name=name,
            options=options.vocabulary,
            reporter=reporter,
            purpose=hparams.model.purpose,
            pairs=reranker.prompt if reranker else None,
        )
    metadata[hparams.key("vocab_size")] = u32(len(tokenizer["tokenizer.ggml.tokens"].data))
    metadata |= {**tokenizer, **description.other_keys}

    tensors = hparams.model.tensors
    if not options.vocab_only:
        tensors |= {tensor.name: tensor for tensor in description.tensors}
        samples_only = checkpoint.headers_only and bool(checkpoint.remote_names)
        tensors |= map_tensors(family, config, hparams, stored, reporter, samples_only)
        warn_of_ollama(hparams, reporter)
        if warning := segment_warning(hparams.model):
            reporter.warn(warning)
    general = general_metadata(checkpoint, name, sum(t.weight_count for t in tensors.values()), reporter)
    return Model(Metadata(architecture | general | metadata), tensors, checkpoint.files)
