"""Checkpoints with model code of their own. That code is never run."""

import re

from ggufkit.families import all_families, is_renamed
from ggufkit.families.spec import Family
from ggufkit.runtime.errors import GgufkitError, listing
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.config import Config

# What stock classes read in any family, or where they have no such part, what the weights would show.
_STOCK = """
    architectures model_type auto_map vocab_size hidden_size intermediate_size num_hidden_layers head_dim
    num_attention_heads num_key_value_heads max_position_embeddings hidden_act rms_norm_eps attention_bias
    mlp_bias lm_head_bias tie_word_embeddings rope_parameters rope_scaling rope_theta partial_rotary_factor
    original_max_position_embeddings is_causal is_decoder is_encoder_decoder add_cross_attention text_config
    quantization_config num_nextn_predict_layers mtp_num_hidden_layers max_sequence_length layer_types
    vision_config
"""
_STOCK_EXPERTS = """
    num_experts num_local_experts num_experts_per_tok moe_intermediate_size output_router_logits
    router_aux_loss_coef router_jitter_noise
"""
# What is for training, loading or generating. transformers 4 saved all of its defaults in nested configs.
_NOT_THE_MODEL = """
    use_cache pretraining_tp gradient_checkpointing chunk_size_feed_forward id2label label2id num_labels
    problem_type return_dict torchscript use_bfloat16 tf_legacy_loss pruned_heads tie_encoder_decoder
    finetuning_task task_specific_params tokenizer_class custom_pipelines prefix attn_implementation
    output_attentions output_hidden_states output_scores output_past return_dict_in_generate max_length
    min_length do_sample early_stopping num_beams num_beam_groups diversity_penalty temperature top_k top_p
    typical_p repetition_penalty length_penalty no_repeat_ngram_size encoder_no_repeat_ngram_size
    bad_words_ids num_return_sequences remove_invalid_values suppress_tokens begin_suppress_tokens
    cache_implementation model_name transformers.js_config sentence_transformers
    sbert_ce_default_activation_function
"""
_BOOKKEEPING = re.compile(
    r"^_|^unsloth|^initializer_|dropout|pdrop$|dtype$|^transformers_version$|_token_(ids?|index)$"
)
_OTHER_MEDIA = re.compile(r"vision|image|audio|video|projector|spatial|^mm_")
_MOST_NAMED = 20
_IGNORING = (
    "If those settings do not change the model, --ignore-custom-code converts it without them. "
    "Otherwise it needs a converter that knows the model."
)


def unread_settings(whole: Config, text: Config, family: Family) -> list[str]:
    """Quoted. `text` is the text model's part of `whole`."""
    known = {*f"{_STOCK} {_NOT_THE_MODEL} {family.config_keys}".split(), *family.config_defaults}
    known |= set(family.old_fields)
    known |= set(_STOCK_EXPERTS.split() if family.has_experts else ())
    given = [key for key in text.fields if key in text]
    given += [key for key in whole.fields if key in whole and not _OTHER_MEDIA.search(key)]
    # Among the rope's parameters, those that belong to some family, as Ministral 3's attention scaling does.
    owned = {key for other in all_families() for key in other.config_keys.split()}
    ropes = (text.section(name) for name in ("rope_parameters", "rope_scaling"))
    given += [key for rope in ropes for key in rope.fields if key in owned and key in rope]
    return [repr(key) for key in dict.fromkeys(given) if key not in known and not _BOOKKEEPING.search(key)]


def own_settings(family: Family) -> set[str]:
    """Those that it has, and a Llama need not."""
    return {*family.config_keys.split(), *family.config_defaults} - set(_STOCK.split())


def _check_renamed(whole: Config, own: list[str], family: Family, ignore: bool, reporter: Reporter) -> None:
    unread = f"It has settings that {family.model_type} does not read: {listing(own, _MOST_NAMED)}."
    if own and not ignore:
        raise GgufkitError(f"{whole.path} may not describe a {family.model_type} model. {unread}", _IGNORING)
    reporter.warn(
        f"{whole.path} names another class, whose code is not run, and is converted as {family.model_type}. "
        f"{f'{unread} ' * bool(own)}Check the file with `gguf verify FILE --source MODEL`, and try it."
    )


def check_custom_code(whole: Config, text: Config, family: Family, ignore: bool, reporter: Reporter) -> None:
    """`text` is the text model's part of `whole`. Without an `auto_map`, no other code can run."""
    if is_renamed(whole):
        _check_renamed(whole, unread_settings(whole, text, family), family, ignore, reporter)
        return
    entries = (entry for config in (whole, text) for entry in config.section("auto_map").fields)
    if not any(entry.startswith("AutoModel") or entry == "AutoConfig" for entry in entries):
        return
    own = unread_settings(whole, text, family)
    stock_types = {name for stock in all_families() for name in (stock.model_type, *stock.other_model_types)}
    if (model_type := text.text("model_type", family.model_type)) not in stock_types:
        own.append(f"the model_type {model_type!r}")
    if not own:
        reporter.note(
            f"{whole.path.name} names model code of its own (auto_map), which is not run. "
            f"It has no settings beyond those of {family.model_type}, and is converted as that."
        )
        return
    found = (
        f"{whole.path} names model code of its own (auto_map), and has settings that only that code can "
        f"read: {listing(own, _MOST_NAMED)}."
    )
    if not ignore:
        raise GgufkitError(
            f"{found} As a stock {family.model_type} model, it may give other results.",
            _IGNORING,
        )
    reporter.warn(f"{found} It is converted as a stock {family.model_type} model, without them.")
