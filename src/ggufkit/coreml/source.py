"""Opening a model, and its tokenizer's files, for a use that llama.cpp has no part in."""

import re
from dataclasses import replace

from ggufkit.coreml.decoder import require_supported
from ggufkit.coreml.tokenizer import tokenizer_files
from ggufkit.format.model import Model
from ggufkit.pipeline.source import open_model, tokenizer_folder
from ggufkit.pipeline.specs import Source
from ggufkit.runtime.progress import Note, Reporter
from ggufkit.sources.location import Repository, find
from ggufkit.vocab.options import VocabOptions

_OTHER_RUNNERS = re.compile("llama.cpp|llama-server|Ollama")


def open_source(source: Source, reporter: Reporter) -> tuple[Model, dict[str, str]]:
    """A checkpoint's own tokenizer.json is copied, so then it need not be one that GGUF can express."""
    found, options = find(source.model, Reporter(), source.revision), source.vocabulary or VocabOptions()
    quiet = reporter.only(lambda event: not (isinstance(event, Note) and _OTHER_RUNNERS.search(event.text)))
    if not isinstance(found, Repository):
        require_supported(model := open_model(source, quiet))
        return model, tokenizer_files(model, None, options.allow_mismatch)
    with tokenizer_folder(found, source.base) as folder:
        if (folder / "tokenizer.json").exists():
            options = replace(options, allow_mismatch=True)
        require_supported(model := open_model(replace(source, vocabulary=options), quiet))
        return model, tokenizer_files(model, folder, options.allow_mismatch)
