"""Sequences of token ids as a batch, with their positions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from ggufkit.engine.device import Device
from ggufkit.engine.network import Network
from ggufkit.engine.spans import Span, mrope_positions, spans_of

Chunks = Sequence[Sequence[int]]

PADDING = -1  # its position


@dataclass(frozen=True)
class Tokens:
    """Each tensor is [batch, tokens]. Shorter sequences are padded on the left, so all end together."""

    ids: Tensor  # in main memory, since embeddings are read from the file by row
    positions: Tensor
    key_positions: Tensor  # those in the KV cache, and then `positions`
    lengths: Tensor  # of each token's sequence, once generation has ended
    longest: int  # of those
    counts: tuple[int, ...]  # each sequence's tokens, without padding
    unpadded: Tensor | None  # the flat indexes of what is not padding, if there is any
    has_padded_keys: bool
    spans: tuple[Span, ...] = ()  # a chunk that has any is alone in its batch
    mrope_positions: Tensor | None = None  # with spans, [1, tokens, 3]

    @classmethod
    def of(cls, sequences: Chunks, device: Device, to_come: int = 0) -> Self:
        """`to_come` more tokens will follow each sequence."""
        counts = tuple(map(len, sequences))
        width, lengths = max(counts), torch.tensor(counts)[:, None]
        ids = torch.tensor([[0] * (width - len(ids)) + list(ids) for ids in sequences], dtype=torch.int64)
        on_host = (torch.arange(width) - (width - lengths)).clamp(min=PADDING)
        is_padded = min(counts) < width
        unpadded = device.upload((on_host.flatten() != PADDING).nonzero()[:, 0]) if is_padded else None
        positions, lengths = device.upload(on_host), device.upload(lengths + to_come).expand(ids.shape)
        tokens = cls(ids, positions, positions, lengths, width + to_come, counts, unpadded, is_padded)
        if not (spans := spans_of(sequences[0])):
            return tokens
        axes = device.upload(torch.from_numpy(mrope_positions(width, spans)))[None]
        return replace(tokens, spans=spans, mrope_positions=axes)

    def followed_by(self, ids: Tensor) -> Self:
        """One more token for each sequence, which attends to these in the KV cache."""
        positions = self.positions[:, -1:] + 1
        return replace(
            self,
            ids=ids[:, None],
            positions=positions,
            key_positions=torch.cat([self.key_positions, positions], dim=1),
            lengths=self.lengths[:, :1],
            counts=(1,) * len(ids),
            unpadded=None,
        )

    @property
    def has_past(self) -> bool:
        return self.key_positions.shape[1] > self.positions.shape[1]

    def distances(self, keys: int) -> Tensor:
        """How far each query comes after each of the last `keys` keys: [batch, queries, keys]."""
        return self.positions[:, :, None] - self.key_positions[:, None, -keys:]

    def unpad(self, x: Tensor) -> Tensor:
        """[batch, tokens, ...] as [real tokens, ...]."""
        return x.flatten(0, 1) if self.unpadded is None else x.flatten(0, 1).index_select(0, self.unpadded)

    def pad(self, rows: Tensor) -> Tensor:
        """The inverse of `unpad`, with zeros for the padding."""
        if self.unpadded is not None:
            rows = rows.new_zeros(self.positions.numel(), *rows.shape[1:]).index_add_(0, self.unpadded, rows)
        return rows.reshape(*self.positions.shape, *rows.shape[1:])

    def select(self, rows: Tensor) -> Self:
        """Some of the real tokens as a batch of one, for an expert. It can neither embed nor attend."""
        positions, lengths = (self.unpad(x)[rows][None] for x in (self.positions, self.lengths))
        return replace(self, positions=positions, lengths=lengths, counts=(len(rows),), unpadded=None)

    def sequences(self, x: Tensor) -> Iterator[Tensor]:
        """[batch, tokens, ...] as each sequence's [tokens, ...]."""
        return (rows[len(rows) - count :] for rows, count in zip(x, self.counts, strict=True))


@dataclass(frozen=True)
class Batch:
    """The tokens of each stack: an encoder-decoder has two. `use_cache` keeps a KV cache for more tokens."""

    stacks: tuple[Tokens, ...]
    use_cache: bool = False

    @classmethod
    def of(cls, chunks: Chunks, network: Network, device: Device) -> Self:
        parts = ([stack.tokens(chunk, network.hparams) for chunk in chunks] for stack in network.graph.stacks)
        return cls(tuple(Tokens.of(part, device) for part in parts))

    def __len__(self) -> int:
        return len(self.stacks[0].counts)


def batched(chunks: Chunks, tokens: int) -> list[Chunks]:
    """Consecutive chunks in groups of at most so many tokens, padding included.

    A longer chunk is alone, and so is one with spans.
    """
    groups: list[Chunks] = []
    for chunk in chunks:
        may_join = groups and not (spans_of(chunk) or spans_of(groups[-1][0]))
        if may_join and (len(groups[-1]) + 1) * max(len(chunk), *map(len, groups[-1])) <= tokens:
            groups[-1] = [*groups[-1], chunk]
        else:
            groups.append([chunk])
    return groups
