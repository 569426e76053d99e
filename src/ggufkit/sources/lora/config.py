"""adapter_config.json. PEFT's options are applied, known not to affect a merge, or refused."""

import math
import re

from ggufkit.runtime.errors import GgufkitError, listing
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.config import Config

_APPLIED = """
    peft_type peft_version base_model_name_or_path revision task_type r lora_alpha use_rslora rank_pattern
    alpha_pattern use_dora modules_to_save trainable_token_indices target_parameters ensure_weight_tying
    init_lora_weights
"""
# The saved tensors show what these chose. PEFT, too, corrects fan_in_fan_out by the kind of each layer.
_SHOWN_BY_TENSORS = """
    target_modules exclude_modules layers_to_transform layers_pattern bias lora_bias fan_in_fan_out
    modules_to_tie target_modules_to_tie
"""
_TRAINING_ONLY = """
    auto_mapping inference_mode lora_dropout megatron_core qalora_group_size runtime_config merge_weights
    loftq_config eva_config corda_config astra_config lora_ga_config velora_config lorap_lr_ratio
    lorap_emb_lr lora_dtype
"""
_KNOWN = frozenset((_APPLIED + _SHOWN_BY_TENSORS + _TRAINING_ONLY).split())
_NOT_APPLIED = """
    layer_replication use_qalora use_bdlora arrow_config kasa_config monteclora_config megatron_config
"""
_LATEST_PEFT = (0, 22)  # whose options these lists hold
_VARIANT = re.compile(r"use_\w+|\w+_config")  # as PEFT names its variants of LoRA
# The others (PiSSA, OLoRA, CorDA, LoftQ, LoRA-GA) subtract the initial adapter from the base.
_INITS_THAT_KEEP_BASE = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
_DEFAULT_RANK = _DEFAULT_ALPHA = 8
MERGE_WITH_PEFT = "Merge it with PEFT's `merge_and_unload`, save the result, and convert that."


class LoraConfig(Config):
    @property
    def peft_version(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", self.text("peft_version", ""))[:3]))

    def rank(self, module: str) -> int:
        key = self._pattern_for(module, "rank_pattern")
        return self.count("r", _DEFAULT_RANK) if key is None else self.section("rank_pattern").count(key)

    def scaling(self, module: str) -> float:
        key, rank = self._pattern_for(module, "alpha_pattern"), self.rank(module)
        patterns = self.section("alpha_pattern")
        alpha = self.real("lora_alpha", _DEFAULT_ALPHA) if key is None else patterns.real(key)
        return alpha / (math.sqrt(rank) if self.flag("use_rslora", False) else rank)

    @property
    def plain_alpha(self) -> float:
        """The alpha that, divided by the rank, scales the modules that no pattern names."""
        alpha, rank = self.real("lora_alpha", _DEFAULT_ALPHA), self.count("r", _DEFAULT_RANK)
        return alpha * math.sqrt(rank) if self.flag("use_rslora", False) else alpha

    def targets_parameter(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{target}") for target in self.texts("target_parameters"))

    def target_name(self, module: str) -> str:
        """What the patterns of ranks and alphas are matched with: the module, or its bare parameter."""
        return f"{module}.weight" if self.targets_parameter(f"{module}.weight") else module

    def saves_module(self, module: str) -> bool:
        """Such a module was trained as a copy, so the weight that it was tied to stayed as it was."""
        return module.endswith(tuple(self.texts("modules_to_save")))

    def token_indices(self, module: str) -> list[int]:
        indices = self.fields.get("trainable_token_indices")
        if isinstance(indices, dict):
            indices = next((listed for name, listed in indices.items() if module.endswith(name)), None)
        if not isinstance(indices, list) or not all(type(index) is int and index >= 0 for index in indices):
            raise GgufkitError(
                f"The adapter has token rows for {module}, and trainable_token_indices in {self.path} "
                "does not list their ids."
            )
        return indices

    def _pattern_for(self, module: str, field: str) -> str | None:
        """The field's first key that matches. Each is a regular expression for the name's end, from a dot."""
        for key in self.section(field).fields:
            try:
                if re.fullmatch(rf"(?:.*\.)?(?:{key})", module):
                    return key
            except re.error as error:
                raise GgufkitError(f"{self.path} has the invalid pattern {key!r}: {error}.") from error
        return None


def check_config(config: LoraConfig, reporter: Reporter) -> None:
    kind = config.text("peft_type", "")
    if kind.upper() != "LORA":
        what = f"an adapter of the type {kind!r}" if kind else "an adapter without a peft_type"
        raise GgufkitError(f"{config.path} describes {what}, and only LoRA is read.", MERGE_WITH_PEFT)
    if config.fields.get("alora_invocation_tokens"):
        raise GgufkitError(
            f"{config.path} sets alora_invocation_tokens: the adapter acts only after certain tokens, "
            "so no merged model behaves like it.",
            "Nor does a file for --lora: llama-server starts it one token earlier than PEFT does, and "
            "llama.cpp's other programs apply it to every token.",
        )
    others = [key for key, value in config.fields.items() if value and key not in _KNOWN]
    variants = [key for key in others if _VARIANT.fullmatch(key) and not key.startswith("unsloth_")]
    # PEFT passes over keys that it does not know, but a later PEFT may know more than these lists do.
    is_later = config.peft_version[:2] > _LATEST_PEFT
    if refused := [key for key in others if key in _NOT_APPLIED.split() or (is_later and key in variants)]:
        names = listing(refused)
        raise GgufkitError(f"{config.path} sets {names}, which ggufkit cannot apply.", MERGE_WITH_PEFT)
    if variants:
        reporter.note(f"{config.path} sets {listing(variants)}, which PEFT ignores, and so does ggufkit.")
    init = config.fields.get("init_lora_weights")
    if str(init).lower() not in _INITS_THAT_KEEP_BASE:
        raise GgufkitError(
            f"{config.path} sets init_lora_weights to {init}, so it needs a changed copy of its base.",
            "Save it as a plain LoRA, with PEFT's path_initial_model_for_weight_conversion.",
        )
    if config.flag("use_dora", False) and config.texts("target_parameters"):
        raise GgufkitError(f"{config.path} sets use_dora with target_parameters, which PEFT does not allow.")
