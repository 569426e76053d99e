"""The context length that a file claims. llama-server and Ollama take no longer prompt."""

from ggufkit.families.config.rope import ORIGINAL, ORIGINAL_STATED, widest_rope, yarn_attention_factor
from ggufkit.families.spec import Description
from ggufkit.format.metadata import u32
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.config import Config

_LONGEST = 2**31 - 1  # llama.cpp's positions are 32-bit integers


def scaled_context(config: Config) -> int:
    """max_position_embeddings, or more where rope scaling was added and that was left as it was.

    Without an original length, YaRN takes max_position_embeddings for it. Linear scaling needs none, and
    trainers save it with the scaled length, so it counts only beside a second length. The factors of llama3
    and LongRoPE are no promise of a length.
    """
    stated, rope = config.count("max_position_embeddings"), widest_rope(config)
    kind = rope.text("rope_type")
    if kind not in ("yarn", "linear") or stated < rope.count(ORIGINAL):  # one below that was chosen
        return stated
    scaled = min(round(rope.count(ORIGINAL) * rope.real("factor", 1.0)), _LONGEST)
    if kind == "linear" and not rope.fields[ORIGINAL_STATED]:
        return scaled if config.fields.get("max_sequence_length") == scaled else stated
    return max(stated, scaled)


def claim_context(config: Config, description: Description, keep: bool, reporter: Reporter) -> Description:
    """The longest context at which llama.cpp runs the source's model, or with `keep` the config's own.

    Rotations stay as they are: wherever they need a length, it has a key of its own.
    """
    if "rope.freq_base" not in description.hparams:
        return description
    stated, length = config.count("max_position_embeddings"), description.hparams["context_length"].data
    if keep:
        length = stated
    if 0 < (window := description.ignored_window) < length:
        cause = f"The model attends to a sliding window of {window:,} tokens, which llama.cpp ignores for it"
        if keep:
            reporter.warn(f"{cause}. Results match the source up to that length, and differ beyond.")
        else:
            reporter.warn(
                f"{cause}, so the file claims a context of {window:,} tokens, not {length:,}. "
                "--keep-context-length claims the config's, at which results differ from the source's."
            )
            length = window
    elif length > stated:
        reporter.note(
            f"The file claims a context of {length:,} tokens, which the rope scaling gives. "
            f"--keep-context-length claims max_position_embeddings, {stated:,}."
        )
    if widest_rope(config).text("rope_type") == "dynamic" and length == stated:
        reporter.warn(
            f"llama.cpp has no dynamic NTK scaling, which starts after {stated:,} tokens. The file claims "
            "that context, and matches the source within it."
        )
    _warn_of_attn_factor(widest_rope(config), reporter)
    return description | {"context_length": u32(length)}


def _warn_of_attn_factor(rope: Config, reporter: Reporter) -> None:
    """DeepSeek-R1-0528-Qwen3-8B cancels YaRN's attention factor by a field that only some programs read."""
    if rope.text("rope_type") != "yarn" or "attention_factor" in rope or rope.real("attn_factor", 1.0) == 1:
        return
    read = yarn_attention_factor(rope, rope.real("factor", 1.0))
    reporter.warn(
        f"The rope scaling has an attn_factor, which vLLM applies and transformers ignores. The file follows "
        f"transformers, with an attention factor of {read:.3g}. To follow vLLM, add "
        f'"attention_factor": {read * rope.real("attn_factor"):.5g} beside it in {rope.path.name}.'
    )
