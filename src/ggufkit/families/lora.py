"""The matrices to which llama.cpp applies an adapter. It loads factors for the others, and ignores them."""

from collections.abc import Iterator

from ggufkit.engine.hparams import Hparams
from ggufkit.engine.network import Role
from ggufkit.families.spec import Family

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
IGNORED = "llama.cpp loads an adapter's factors for it, and never applies them"
TIED = "the base has one matrix for its embedding and its output head, and llama.cpp can adapt neither"
_ABORTS = "llama.cpp aborts on an adapter for it in this architecture"
_SHARED = "the encoder and the decoder share it in GGUF, and PEFT adapts each use apart"
_MULTIPLIED = (Role.ATTENTION, Role.FEED_FORWARD, Role.EXPERTS, Role.ROUTER)


def lora_obstacles(family: Family, hparams: Hparams, is_tied: bool) -> dict[str, str]:
    """For each tensor that cannot take an adapter, the reason."""
    return dict(_obstacles(family, hparams, is_tied))


def _obstacles(family: Family, hparams: Hparams, is_tied: bool) -> Iterator[tuple[str, str]]:
    for name, weight, layer in family.table(hparams):
        if name in (key.format(n=layer.layer) for key in family.without_lora):
            yield name, IGNORED
        elif name in (key.format(n=layer.layer) for key in family.aborts_with_lora):
            yield name, _ABORTS
        elif name in (EMBEDDING, HEAD):
            # A tied head has the embedding's name, so llama.cpp gives it the embedding's factors, and aborts.
            if is_tied and not family.only_embeds:
                yield name, TIED
            elif name == EMBEDDING and len(family.graph.stacks) > 1:
                yield name, _SHARED
        elif weight.role not in _MULTIPLIED:
            yield name, IGNORED
