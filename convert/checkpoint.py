"""A checkpoint's config, tokenizer, card and weights, brought together as one lazy model."""

from ggufkit.convert.general import general_metadata
from ggufkit.convert.tensors import embedding_rows, map_tensors
from ggufkit.families import family_of_config
from ggufkit.format.metadata import Metadata, string, u32
from ggufkit.format.model import Model
from ggufkit.forward.settings import read_settings
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.progress import Reporter
from ggufkit.runtime.text import read_json_object
from ggufkit.sources.config import Config
from ggufkit.sources.location import Repository
from ggufkit.sources.weights import read_weights, weight_files
from ggufkit.vocab.build import vocabulary_metadata
from ggufkit.vocab.options import TOKENIZER_FILES, VocabOptions


def read_config(repository: Repository) -> Config:
    path = repository.folder / "config.json"
    if not path.exists():
        ggufs = sorted(repository.folder.glob("*.gguf"))
        hint = f"To use a GGUF file, name it: {ggufs[0]}" if ggufs else ""
        if repository.hub_id:
            hint = f"For a GGUF file of that repository, add its type: {repository}:Q4_K_M"
        raise GgufkitError(f"{repository} has no config.json, so it is not a Hugging Face checkpoint.", hint)
    return Config(path, read_json_object(path))


def open_checkpoint(
    repository: Repository,
    reporter: Reporter,
    vocabulary: VocabOptions,
    *,
    name: str | None = None,
    vocab_only: bool = False,
) -> Model:
    """Everything is checked from headers alone. Matrices keep the checkpoint's type, and vectors become F32."""
    config = read_config(repository)
    family = family_of_config(config)
    if "quantization_config" in config and not vocab_only:
        method = config.section("quantization_config").text("quant_method", "an unnamed method")
        raise GgufkitError(
            f"{repository} is already quantized, with {method}.", "Use the model's 16-bit checkpoint."
        )
    config = config.with_defaults(family.config_defaults)
    description = family.describe(config, reporter)
    repository.fetch([*TOKENIZER_FILES, "README.md"])
    files = [] if vocab_only else weight_files(repository)
    stored = read_weights(files)

    rows = embedding_rows(family, stored) or (config.count("vocab_size") if "vocab_size" in config else None)
    name = name or repository.name
    tokenizer = vocabulary_metadata(
        repository.folder, rows=rows, model_name=name, options=vocabulary, reporter=reporter
    )
    settings = description.settings | {"vocab_size": u32(len(tokenizer["tokenizer.ggml.tokens"].data))}
    metadata = Metadata({"general.architecture": string(family.architecture)})
    metadata |= general_metadata(
        repository, name, sum(tensor.weight_count for tensor in stored.values()), reporter
    )
    metadata |= {f"{family.architecture}.{key}": value for key, value in settings.items()}
    metadata |= tokenizer

    inputs = (*files, *(path for path in repository.folder.iterdir() if path.suffix.lower() != ".gguf"))
    model = Model(metadata, {}, inputs)
    if not vocab_only:
        model.tensors.update((tensor.name, tensor) for tensor in description.tensors)
        model.tensors.update(map_tensors(family, config, read_settings(model), stored, reporter))
    return model
