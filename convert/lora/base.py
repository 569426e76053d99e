"""What an adapter's base is in GGUF, as far as its config tells."""

from dataclasses import dataclass, replace

from ggufkit.convert.custom_code import check_custom_code
from ggufkit.convert.options import ConvertOptions
from ggufkit.convert.reranker import find_reranker
from ggufkit.engine.hparams import Hparams
from ggufkit.families import family_of_config
from ggufkit.families.lora import HEAD
from ggufkit.families.spec import Family
from ggufkit.format.metadata import Metadata, string, u32
from ggufkit.format.model import Model
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.checkpoint import Checkpoint
from ggufkit.sources.config import Config
from ggufkit.sources.lora.tying import CLASSES_WITH_HEAD
from ggufkit.sources.pooling import MODULES


@dataclass(frozen=True)
class Base:
    family: Family
    config: Config  # the text model's
    hparams: Hparams
    vocab_size: int | None
    is_tied: bool  # its file has no head, and llama.cpp takes the embedding for one
    classifier: tuple[str, ...]  # a reranker's tensors after the layers, by their names in the checkpoint


def describe_base(checkpoint: Checkpoint, options: ConvertOptions, reporter: Reporter) -> Base:
    base = replace(checkpoint, repository=checkpoint.base, adapter=None)
    family, config = family_of_config(base.config)
    check_custom_code(base.config, config, family, options.config.ignore_custom_code, reporter)
    quiet, vocab_size = Reporter(), base.vocab_size()  # other notes would be about the base's own file
    description = family.describe(config, quiet)
    keys = {**description.hparams, **({"vocab_size": u32(vocab_size)} if vocab_size else {})}
    metadata = Metadata({"general.architecture": string(family.architecture), **description.other_keys})
    metadata |= {f"{family.architecture}.{key}": value for key, value in keys.items()}

    ranks = find_reranker(base, family, config, quiet) is not None
    classes = base.config.texts("architectures")
    has_head = not classes or any(name.endswith(CLASSES_WITH_HEAD) for name in classes)
    generates = has_head and not ranks and not base.base.has(MODULES)
    needs_head = HEAD in family.weights and not family.weights[HEAD].optional
    is_tied = not needs_head and (config.flag("tie_word_embeddings", False) or not generates)
    classifier = tuple(family.classifier.values()) if ranks else ()
    return Base(family, config, family.hparams(Model(metadata, {})), vocab_size, is_tied, classifier)
