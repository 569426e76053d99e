"""What an adapter may hold that a file for `--lora` cannot. llama.cpp reads only pairs of factors."""

from ggufkit.runtime.errors import GgufkitError, listing
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.checkpoint import Checkpoint
from ggufkit.sources.lora.adapter import Adapter
from ggufkit.sources.lora.base_weights import short_name
from ggufkit.sources.lora.merge import saved_vocab_size
from ggufkit.sources.lora.tying import EMBEDDINGS, HEAD
from ggufkit.sources.pooling import MODULES, POOLING_FILES, has_module, read_pooling
from ggufkit.vocab.chat.template import TEMPLATE_KEY
from ggufkit.vocab.export.chat import template_metadata
from ggufkit.vocab.options import TOKENIZER_FILES
from ggufkit.vocab.readers.config import TokenizerConfig
from ggufkit.vocab.readers.detect import read_source

MERGE = "Merge it into its base instead: leave out --adapter."


def refusal(adapter: Adapter, problem: str) -> GgufkitError:
    return GgufkitError(f"{adapter.repository} cannot be a file for --lora: {problem}.", MERGE)


def require_only_factors(adapter: Adapter, vocab_size: int | None, reporter: Reporter) -> None:
    if adapter.config.flag("use_dora", False):
        raise refusal(adapter, "it uses DoRA, and the format has no place for its magnitudes")
    modules, saved = adapter.weights.modules, adapter.weights.saved
    if vocab_size and (rows := saved_vocab_size(adapter, vocab_size)) != vocab_size:
        problem = (
            f"its embedding has {rows:,} rows and the base's {vocab_size:,}, and it can have no new tokens"
        )
        raise refusal(adapter, problem)
    if trained := [module for module, roles in modules.items() if "token_rows" in roles]:
        raise refusal(adapter, f"it replaces the rows of some tokens in {listing(trained)}")
    biases = [f"{module}.lora_B.bias" for module, roles in modules.items() if "B_bias" in roles]
    if biases := biases + [name for name in saved if name.endswith("bias")]:
        raise refusal(adapter, f"it has trained biases ({listing(biases, 3)})")
    # Beside the factors of an embedding or a head, PEFT saves the frozen matrix unless it is told not to.
    ends = [module for module in modules if short_name(module) in (*EMBEDDINGS, HEAD)]
    copies = [name for name in saved if name.removesuffix(".weight") in ends]
    if whole := [name for name in saved if name not in copies]:
        raise refusal(adapter, f"it has saved modules, which replace the base's ({listing(whole, 3)})")
    if copies:
        reporter.note(f"Left out: PEFT's copy of the base's {listing(copies)}.")


def check_tokenizer(checkpoint: Checkpoint, adapter: Adapter, reporter: Reporter) -> None:
    """llama.cpp takes the tokenizer and the template from the base's file, so the adapter's are lost.

    Most embeddings have spare rows, so tokens can be added without a trace in the weights.
    """
    adapter.repository.fetch(TOKENIZER_FILES)
    if not any(any(adapter.repository.folder.glob(pattern)) for pattern in TOKENIZER_FILES):
        return
    with checkpoint.tokenizer_folder(TOKENIZER_FILES) as folder:
        own, inherited = TokenizerConfig(folder), TokenizerConfig(checkpoint.base.folder)
        template, base_template = (
            template_metadata(c, Reporter()).get(TEMPLATE_KEY) for c in (own, inherited)
        )
        try:
            tokens = read_source(folder).tokens
        except GgufkitError:
            tokens = {}
    try:
        base_tokens = read_source(checkpoint.base.folder).tokens
    except GgufkitError:  # the base may be a config alone, whose size is then all that is known
        size = checkpoint.vocab_size()
        base_tokens = {index: text for index, text in tokens.items() if not size or index < size}
        base_template = template
    padding = own.token_text("pad")  # which no prompt holds, unless it has another use too
    unused = padding if padding not in map(own.token_text, ("bos", "eos")) else None
    if new := [repr(text) for index, text in tokens.items() if text not in (base_tokens.get(index), unused)]:
        raise refusal(adapter, f"it has new tokens, which the base's vocabulary lacks ({listing(new, 3)})")
    if template and template != base_template:
        reporter.warn(
            f"{adapter.repository} has a chat template of its own, and llama.cpp uses the base's. "
            "Pass the adapter's to llama-server with --chat-template-file."
        )
    if own.token_text("eos") != (base_eos := inherited.token_text("eos")) and base_eos:
        reporter.warn(
            f"{adapter.repository} ends a text with {own.token_text('eos')}, and its base with {base_eos}. "
            "llama.cpp goes by the base's file, so replies may not stop. Merging avoids that."
        )


def check_pooling(checkpoint: Checkpoint, adapter: Adapter, reporter: Reporter) -> None:
    """sentence-transformers saves its modules with an adapter, and llama.cpp takes the base's."""
    if not adapter.repository.has(MODULES):
        return
    checkpoint.fetch(POOLING_FILES)
    if has_module(adapter.repository.folder, "Dense"):
        raise refusal(adapter, "it has saved modules, which replace the base's (Dense)")
    if not has_module(adapter.repository.folder, "Pooling"):
        return
    own, inherited = (read_pooling(r.folder, Reporter(), True) for r in (adapter.repository, checkpoint.base))
    if own is not None and own != inherited:
        reporter.warn(
            f"{adapter.repository} has a pooling of its own, and llama.cpp uses the base's. "
            f"Run it with --pooling {own.name.lower()}."
        )
