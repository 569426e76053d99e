"""A LoRA adapter as a GGUF file: a pair of factors for each tensor of the base that it changes."""

from dataclasses import dataclass

from ggufkit.format.model import Floats, Model, Tensor

LORA_A, LORA_B = ".lora_a", ".lora_b"
TYPE_KEY, ALPHA_KEY, INVOCATION_KEY = "adapter.type", "adapter.lora.alpha", "adapter.alora.invocation_tokens"


@dataclass(frozen=True)
class Pair:
    """llama.cpp adds `scale * b @ a` to the base's tensor. An embedding's `a` has a row for each token."""

    name: str
    a: Tensor
    b: Tensor
    scale: float

    @property
    def rank(self) -> int:
        return self.b.row_length

    @property
    def _is_lookup(self) -> bool:
        return self.name.endswith("token_embd.weight")

    @property
    def base_shape(self) -> tuple[int, ...] | None:
        """That of the tensor that it fits. None if the factors do not fit each other."""
        a, b = ((*factor.shape, 1, 1, 1)[:4] for factor in (self.a, self.b))
        rank, shape = (a[0], (b[1], a[1])) if self._is_lookup else (a[1], (a[0], b[1]))
        return (*shape, *self.a.shape[2:]) if rank == self.rank and a[2:] == b[2:] else None

    def factors(self, matrix: int) -> tuple[Floats, Floats]:
        """Their product is the update of that expert, or of the one matrix, which is number 0."""
        a, b = (
            factor.values(*(n * factor.row_count // factor.matrix_count for n in (matrix, matrix + 1)))
            for factor in (self.a, self.b)
        )
        return (self.scale * a, b.T) if self._is_lookup else (self.scale * b, a)


def lora_pairs(adapter: Model) -> dict[str, Pair]:
    """By the name of the base's tensor. With an alpha of 0, llama.cpp does not scale."""
    alpha, tensors = adapter.metadata.scalar(ALPHA_KEY, float, 0.0), adapter.tensors
    names = (name.removesuffix(LORA_A) for name in tensors if name.endswith(LORA_A))
    return {
        name: Pair(name, tensors[name + LORA_A], b, alpha / max(b.row_length, 1) if alpha else 1.0)
        for name in names
        if (b := tensors.get(name + LORA_B))
    }
