"""The base's tensors, found by the names that an adapter uses for them."""

import re
from dataclasses import replace
from functools import lru_cache
from itertools import count

from ggufkit.format.model import FLOAT_TYPES, Tensor
from ggufkit.format.views import transposed
from ggufkit.runtime.errors import GgufkitError
from ggufkit.sources.config import Config
from ggufkit.sources.lora.adapter import Adapter
from ggufkit.sources.weights import experts
from ggufkit.sources.weights.dtypes import described
from ggufkit.sources.weights.quantization import from_mxfp4

# An adapter names modules as transformers holds them in memory, which is not always as it saves them.
_PREFIXES = re.compile(
    r"^((model|transformer|backbone|language_model|text_model|bert|roberta|gpt_neox|auto_model)\.)+|vision_model\."
)
# GPT-NeoX's and EXAONE 3's own names, which adapters from transformers 4 have, and those of transformers 5.
_RENAMED = {
    r"^(embed_in|wte)\b": "embed_tokens",
    r"^embed_out\b": "lm_head",
    r"^h\.": "layers.",
    r"^ln_f\b": "norm",
    r"\.ln_1\b": ".input_layernorm",
    r"\.ln_2\b": ".post_attention_layernorm",
    r"\.attn\.attention\.out_proj\b": ".self_attn.o_proj",
    r"\.attn\.attention\.": ".self_attn.",
    r"\.mlp\.c_fc_0\b": ".mlp.gate_proj",
    r"\.mlp\.c_fc_1\b": ".mlp.up_proj",
    r"\.mlp\.c_proj\b": ".mlp.down_proj",
}
_ANY_RENAMED = re.compile("|".join(_RENAMED))
_MIXTRAL_EXPERT = re.compile(r"(\.experts\.\d+\.)(w[123])\b")
_CACHED_FACTORS = 8
OTHER_BASE = "Check that the base is the model that the adapter was trained on. --base names another."


def short_name(name: str) -> str:
    name = _MIXTRAL_EXPERT.sub(lambda old: old[1] + experts.PROJECTIONS[old[2]], experts.current_name(name))
    name = _PREFIXES.sub("", name).replace(".block_sparse_moe.", ".mlp.")
    for old, new in _RENAMED.items() if _ANY_RENAMED.search(name) else ():
        name = re.sub(old, new, name)
    return name


class BaseWeights:
    """`tensors` starts as the base's and ends as the merged model's."""

    def __init__(self, adapter: Adapter, tensors: dict[str, Tensor], config: Config) -> None:
        self.adapter, self.config = adapter, config
        self.is_gpt_oss = experts.is_gpt_oss(config)
        self.fused = experts.fused_parameters(config)
        self.has_transposed_experts = experts.has_transposed_experts(config)
        self.tensors = dict(tensors)
        self._names = {short_name(name): name for name in tensors}
        # Each range of rows needs all of lora_A and lora_B, and all factors together may be gigabytes.
        self.factor = lru_cache(_CACHED_FACTORS)(Tensor.values)

    def find(self, name: str) -> str | None:
        found = name if name in self.tensors else self._names.get(short_name(name))
        return found if found in self.tensors else None

    def add(self, tensor: Tensor) -> None:
        self.tensors[tensor.name] = tensor
        self._names[short_name(tensor.name)] = tensor.name

    def unfuse_experts(self, block: str, projection: str) -> None:
        """Gives each of a block's experts its own matrix, if the base fuses them."""
        fused, tensors = experts.fused_name(projection, self.fused), self.tensors
        name = self.find(f"{block}.experts.{fused}") or self.find(f"{block}.experts.{fused}_blocks") or ""
        name, stored_block = name.removesuffix("_blocks"), name.rpartition(".experts.")[0]
        if f"{name}_blocks" in tensors and f"{name}_scales" in tensors:
            whole = from_mxfp4(tensors.pop(f"{name}_blocks"), tensors.pop(f"{name}_scales"))
        elif name in tensors and len(tensors[name].shape) == 3:
            whole = transposed(tensors.pop(name)) if self.has_transposed_experts else tensors.pop(name)
        else:
            return
        for expert in range(whole.matrix_count):
            for half, part in experts.split_gate_up(fused, whole.part(expert), self.is_gpt_oss).items():
                self.add(replace(part, name=f"{experts.expert_name(stored_block, expert, half)}.weight"))

    def fuse_gpt_oss(self) -> None:
        if self.is_gpt_oss:
            self.tensors = experts.fuse_gpt_oss(self.tensors)
            self._names = {short_name(name): name for name in self.tensors}

    def get(self, name: str) -> Tensor:
        found = self.find(name)
        if found is None:
            raise self.adapter.error(f"changes {name}, which its base does not have", OTHER_BASE)
        if self.tensors[found].type not in FLOAT_TYPES:
            raise self.adapter.error(
                f"changes {name}, which its base stores quantized", "Name the 16-bit model with --base."
            )
        return self.tensors[found]

    def expert_count(self, block: str, projection: str) -> int:
        """How many experts have this projection as a separate matrix."""
        names = (f"{experts.expert_name(block, n, projection)}.weight" for n in count())
        return next(n for n, name in enumerate(names) if not self.find(name))

    def shape_error(self, weight: Tensor, *tensors: Tensor, hint: str = OTHER_BASE) -> GgufkitError:
        return self.adapter.error(f"has {described(*tensors)}, against the base's {described(weight)}", hint)

    def check_rank(self, name: str, a: Tensor, b: Tensor, expected: int) -> None:
        """The scale is computed from the configured rank, so a wrong one would pass unseen."""
        if len(a.shape) != 2 or len(b.shape) != 2 or {a.row_count, b.row_length} != {expected}:
            raise self.adapter.error(
                f"has factors of the shapes {list(a.shape[::-1])} and {list(b.shape[::-1])} for {name}, "
                f"and {self.adapter.config.path.name} gives the rank {expected}",
                "Use the configuration that was saved with these weights.",
            )
