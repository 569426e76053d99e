"""An output head that shares its weight with the embedding, under an adapter that changes either.

The merged model computes what the adapter was trained to compute. Where only one of the two was changed,
they are untied. `merge_and_unload` would add a low-rank update of either to both, and warns of that.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from ggufkit.format.model import Tensor
from ggufkit.format.views import same_values
from ggufkit.sources.lora.adapter import AdapterWeights, Roles
from ggufkit.sources.lora.base_weights import BaseWeights, short_name

HEAD = "lm_head"
EMBEDDINGS = ("embed_tokens", "shared", "embeddings", "embeddings.word_embeddings")
# An encoder-decoder looks tokens up through these, and GGUF has one tensor for them and `shared`.
_ALIASES = ("encoder.embed_tokens", "decoder.embed_tokens")
CLASSES_WITH_HEAD = ("CausalLM", "LMHeadModel", "ConditionalGeneration")
_TIES_FACTORS_SINCE = (0, 19)  # before it, ensure_weight_tying applied to saved modules alone
_TASKS_WITH_HEAD = ("CAUSAL_LM", "SEQ_2_SEQ_LM")


@contextmanager
def untied_head(base: BaseWeights) -> Iterator[AdapterWeights]:
    """Gives a tied head its own tensor and the changes that it shares, and ties it again if still equal."""
    trained = base.adapter.weights
    modules, saved = dict(trained.modules), dict(trained.saved)
    weights = replace(trained, modules=modules, saved=saved)
    _fold_aliases(base, modules, saved)
    embedding = next(filter(base.find, (f"{module}.weight" for module in EMBEDDINGS)), "")
    embedding_module, stored_head = embedding.removesuffix(".weight"), base.find(f"{HEAD}.weight")
    module_names = {short_name(name): name for name in modules}
    saved_names = {short_name(name).removesuffix(".weight"): name for name in saved}
    changed = {embedding_module, HEAD} & (module_names.keys() | saved_names.keys())
    if base.adapter.is_mlx:  # MLX has no separate head where it is tied, so an update reaches both uses
        if embedding and stored_head and HEAD not in changed and _is_tied(base, embedding, False):
            del base.tensors[stored_head]
        yield weights
        return
    if not embedding or not changed or not _is_tied(base, embedding, HEAD in changed):
        yield weights
        return

    config, head = base.adapter.config, stored_head or f"{HEAD}.weight"
    base.add(replace(base.get(embedding), name=head))
    kept_tied = config.flag("ensure_weight_tying", False)
    # Saved rows reach both, unless they belong to a copy that was trained alone.
    for source, other in ((embedding_module, HEAD), (HEAD, embedding_module)):
        if source in saved_names and other not in saved_names:
            name = saved_names[source]
            if kept_tied or not config.saves_module(name.removesuffix(".weight")):
                saved[f"{other}.weight"] = saved[name]
    of_embedding = modules.get(module_names.get(embedding_module, ""), {})
    head_module = module_names.get(HEAD, HEAD)
    ties_factors = not () < config.peft_version < _TIES_FACTORS_SINCE  # no version counts as a recent one
    follows = kept_tied and ties_factors and "embedding_A" in of_embedding
    if follows:
        modules.pop(head_module, None)  # its factors are the embedding's, transposed
    elif "token_rows" in of_embedding and not config.saves_module(head_module):
        modules[head_module] = {"token_rows": of_embedding["token_rows"]} | modules.get(head_module, {})

    yield weights

    merged = base.get(embedding)
    if follows or same_values(merged, base.get(head)):
        base.add(replace(merged, name=head))
        if not stored_head:
            del base.tensors[head]


def _is_tied(base: BaseWeights, embedding: str, head_is_changed: bool) -> bool:
    config = base.config
    sections = [part for part in (config, config.section("text_config")) if "tie_word_embeddings" in part]
    if sections and not any(section.flag("tie_word_embeddings") for section in sections):
        return False
    if base.find(f"{HEAD}.weight"):
        return same_values(base.get(embedding), base.get(f"{HEAD}.weight"))
    return (
        head_is_changed
        or base.adapter.config.text("task_type", "") in _TASKS_WITH_HEAD
        or any(name.endswith(CLASSES_WITH_HEAD) for name in config.texts("architectures"))
    )


def _fold_aliases(base: BaseWeights, modules: dict[str, Roles], saved: dict[str, Tensor]) -> None:
    if not base.find("shared.weight"):
        return
    config = base.adapter.config
    copies = [name.removesuffix(".weight") for name in saved]
    trained_alone = [*modules, *(module for module in copies if config.saves_module(module))]
    if alone := [module for module in trained_alone if module in ("shared", *_ALIASES)]:
        raise base.adapter.error(
            f"trains {alone[0]} apart from the other uses of the embedding, which are one tensor in GGUF", ""
        )
    for alias in (f"{module}.weight" for module in _ALIASES):
        if alias in saved:
            saved.setdefault("shared.weight", saved.pop(alias))
    if "shared.weight" in saved:
        for alias in _ALIASES:
            base.tensors.pop(f"{alias}.weight", None)
