"""The type that each preset gives each tensor, as llama-quantize chooses it.

Like llama-quantize, this goes by tensor names alone, so that it works for any architecture.
"""

import re
from collections import Counter
from enum import Enum
from typing import NamedTuple

from ggufkit.format.adapter import LORA_A, LORA_B
from ggufkit.format.model import INTEGER_TYPES, Model, TensorInfo, block_length
from ggufkit.format.model import TensorType as T
from ggufkit.quantize.codecs.registry import CODECS
from ggufkit.quantize.plan.presets import Preset

# llama-quantize quantizes these. They come after the pooling, where no mean over tokens evens out an error.
AFTER_POOLING = ("cls.weight", "cls.output.weight", "dense_2.weight", "dense_3.weight")
_KEPT_NAMES = ("position_embd.weight", "token_types.weight", *AFTER_POOLING)
_KEPT_PARTS = re.compile(
    r"_norm\.weight|ffn_gate_inp\.weight|attn_rel_b\.weight|ssm_conv1d|shortconv\.conv\.weight"
    r"|altup|laurel|per_layer_model_proj"
    r"|time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused)\.weight"
    r"|\.position_embd|\.rel_pos|\.patch_embd|\.patch_merger|sam\.(pos_embd|neck\.|net_)"
    r"|ffn_gate_tid2eid\.weight|indexer\.[kq]_proj\.weight|a\.rvq\.codebook|mm\.a\.code_embd"
)
_FALLBACKS = {
    T.Q2_K: T.Q4_0,
    T.Q3_K: T.Q4_0,
    T.Q4_K: T.Q5_0,
    T.Q5_K: T.Q5_1,
    T.Q6_K: T.Q8_0,
    **dict.fromkeys((kind for kind in T if kind.name.startswith("IQ")), T.IQ4_NL),
}
_LAYER = re.compile(r"blk\.(\d+)\.")
_LAYERS_OF_70B = {"llama": 80, "qwen2": 80, "deci": 80, "olmo": 80, "jais2": 68}


# The presets that give some tensor another type than their base type. None stays with the base type.
Departures = dict[str, T | None]


class Category(Enum):
    """llama-quantize's tensor categories, each with the pattern of its names."""

    OUTPUT = r"^output\.weight$"
    EMBEDDING = r"^(per_layer_)?token_embd\.weight$"
    ATTENTION_V = r"attn_(v|qkv|kv_b)\.weight"
    ATTENTION_K = r"attn_k\.weight"
    ATTENTION_Q = r"attn_q\.weight"
    ATTENTION_OUTPUT = r"attn_output\.weight"
    FFN_UP = r"ffn_up"
    FFN_GATE = r"ffn_gate"
    FFN_DOWN = r"ffn_down"
    OTHER = r""

    @classmethod
    def of(cls, name: str) -> "Category":
        return next(category for category in cls if re.search(category.value, name))


class Depth(NamedTuple):
    """A tensor is number `position` of `total` in its category."""

    position: int
    total: int

    def in_first(self, fraction: int) -> bool:
        return self.position < self.total // fraction

    @property
    def is_outer(self) -> bool:
        """In the first or the last eighth."""
        return self.in_first(8) or self.position >= 7 * self.total // 8

    @property
    def use_more_bits(self) -> bool:
        return self.is_outer or (self.position - self.total // 8) % 3 == 2


def layer_of(name: str) -> int:
    return int(match[1]) if (match := _LAYER.match(name)) else -1


def is_quantizable(tensor: TensorInfo) -> bool:
    name = tensor.name.removesuffix(LORA_A).removesuffix(LORA_B)  # an adapter's factors follow their matrix
    is_matrix = tensor.row_count > 1 and name.endswith("weight") and tensor.type not in INTEGER_TYPES
    return is_matrix and name not in _KEPT_NAMES and not _KEPT_PARTS.search(name)


def fitting_type(wanted: T, row_length: int) -> T:
    """The type itself, or its fallback when rows are not whole blocks."""
    kinds = wanted, _FALLBACKS.get(wanted, T.F16), T.F16
    return next(kind for kind in kinds if row_length % block_length(kind) == 0)


class Mix:
    """One preset's types for one model."""

    def __init__(self, preset: Preset, model: Model, has_imatrix: bool) -> None:
        heads = model.hparam("attention.head_count")
        kv_heads = model.hparam("attention.head_count_kv", heads)
        self.preset, self.architecture, self.has_imatrix = preset, model.architecture, has_imatrix
        self.layers, self.experts = model.hparam("block_count"), model.hparam("expert_count")
        self.n_gqa = heads // kv_heads if kv_heads else 0
        self.is_tied = "output.weight" not in model.tensors
        self._attention_v_count = sum(Category.of(name) is Category.ATTENTION_V for name in model.tensors)
        self._seen: Counter[Category] = Counter()

    @property
    def is_70b(self) -> bool:
        if self.architecture == "llama" and (self.n_gqa == 1 or self.experts == 8):
            return False
        return _LAYERS_OF_70B.get(self.architecture) == self.layers

    def next_type(self, tensor: TensorInfo) -> T:
        """Ask in the order of the layers. As in llama-quantize, only the tensors asked for count as depth."""
        category = Category.of(tensor.name)
        is_ffn = category in (Category.FFN_UP, Category.FFN_GATE, Category.FFN_DOWN)
        by_layer = is_ffn and self.experts > 1 and not self.preset.is_below_three_bits
        position = layer_of(tensor.name) if by_layer else self._seen[category]
        total = self._attention_v_count if category is Category.ATTENTION_V else self.layers
        self._seen[category] += 1
        return self._type(tensor, category, Depth(position, total))

    def _type(self, tensor: TensorInfo, category: Category, depth: Depth) -> T:
        name, base = self.preset.name, self.preset.base
        if base is T.MXFP4:
            return T.MXFP4 if tensor.matrix_count > 1 else T.Q8_0
        if category is Category.OUTPUT or (category is Category.EMBEDDING and self.is_tied):
            if base is T.Q8_0 or self.architecture == "falcon" or tensor.row_length % block_length(base):
                return T.Q8_0
            return T.Q5_K if CODECS[base].needs_imatrix else T.Q6_K
        if self.preset.is_below_three_bits:
            return self._below_three_bits(category, depth) or base
        if category in (Category.ATTENTION_V, Category.ATTENTION_K) and self.experts == 8:
            return T.Q8_0
        chosen = self._departures(category, depth).get(name) or base
        if category is Category.ATTENTION_V and self.is_70b and chosen in (T.Q3_K, T.Q4_K):
            return T.Q5_K
        return chosen

    def _below_three_bits(self, category: Category, depth: Depth) -> T | None:
        is_larger = self.preset.name in ("IQ2_S", "IQ2_M")
        raised = T.IQ3_S if is_larger else T.Q2_K
        attention_output = raised if is_larger else T.IQ2_XXS if self.preset.name.startswith("IQ1") else None
        return {
            Category.EMBEDDING: raised,
            Category.ATTENTION_V: T.Q4_K if self.n_gqa >= 4 or self.experts >= 4 else raised,
            Category.ATTENTION_K: T.Q4_K if self.experts == 8 else None,
            Category.ATTENTION_OUTPUT: T.Q5_K if self.experts == 8 else attention_output,
            Category.FFN_DOWN: raised if depth.in_first(8) else None,
        }.get(category)

    def _departures(self, category: Category, depth: Depth) -> Departures:
        match category:
            case Category.EMBEDDING:
                return {"IQ3_XXS": T.IQ3_S}
            case Category.ATTENTION_Q | Category.ATTENTION_K:
                return {"IQ3_XXS": T.IQ2_S, "IQ3_XS": T.IQ3_XXS}
            case Category.ATTENTION_V:
                return self._attention_v(depth)
            case Category.ATTENTION_OUTPUT:
                return self._attention_output()
            case Category.FFN_UP | Category.FFN_GATE:
                return {"IQ3_XS": None if depth.is_outer else T.IQ3_XXS}
            case Category.FFN_DOWN:
                return self._ffn_down(depth)
        return {}

    def _attention_v(self, depth: Depth) -> Departures:
        is_grouped = self.n_gqa >= 4
        return {
            "Q2_K": T.Q4_K if is_grouped else T.Q3_K,
            **dict.fromkeys(("Q2_K_S", "IQ3_XXS", "IQ3_XS", "IQ3_S"), T.Q4_K if is_grouped else None),
            "IQ3_M": T.Q4_K,
            "Q3_K_M": T.Q5_K if depth.position < 2 else T.Q4_K,
            "Q3_K_L": T.Q5_K,
            "Q4_K_S": T.Q5_K if depth.position < 4 else None,
            **dict.fromkeys(("Q4_K_M", "Q5_K_M"), T.Q6_K if depth.use_more_bits else None),
            **dict.fromkeys(("IQ4_NL", "IQ4_XS"), T.Q5_K if is_grouped else None),
        }

    def _ffn_down(self, depth: Depth) -> Departures:
        early = depth.in_first(8)
        departures: Departures = {
            "Q2_K": T.Q3_K,
            "Q2_K_S": T.Q4_K if early else None,
            "IQ3_M": T.Q4_K if early or (self.experts == 8 and depth.use_more_bits) else None,
            "Q3_K_M": T.Q5_K if depth.in_first(16) else T.Q4_K,
            "Q3_K_L": T.Q5_K,
            "Q4_K_S": T.Q5_K if early else None,
            **dict.fromkeys(("Q4_K_M", "Q5_K_M"), T.Q6_K if depth.use_more_bits else None),
            **dict.fromkeys(("IQ4_NL", "IQ4_XS"), T.Q5_K if early and not self.has_imatrix else None),
            "Q4_0": T.Q4_1 if early and self.has_imatrix else None,
            "Q5_0": T.Q5_1 if early and self.has_imatrix else None,
        }
        if self.architecture == "falcon":
            departures |= {
                "Q3_K_M": T.Q5_K if depth.in_first(16) else T.Q4_K if depth.use_more_bits else None,
                "Q3_K_L": T.Q4_K,
                "Q4_K_S": None,
                "Q4_K_M": T.Q6_K if depth.in_first(16) else T.Q5_K if depth.use_more_bits else None,
            }
        return departures

    def _attention_output(self) -> Departures:
        if self.architecture == "falcon":
            return {"Q3_K_L": T.Q4_K}
        if self.experts == 8:
            k_quants = ("Q2_K", "Q3_K_S", "Q3_K_M", "Q4_K_S", "Q4_K_M")
            i_quants = ("IQ3_XXS", "IQ3_XS", "IQ3_S", "IQ3_M", "IQ4_NL", "IQ4_XS")
            return dict.fromkeys(k_quants + i_quants, T.Q5_K)
        return {"Q2_K": T.Q3_K, "IQ3_XXS": T.IQ3_S, "IQ3_M": T.Q4_K, "Q3_K_M": T.Q4_K, "Q3_K_L": T.Q5_K}
