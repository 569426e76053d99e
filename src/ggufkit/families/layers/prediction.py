"""A multi-token prediction (MTP) layer as a model of its own: the draft that llama-server takes with -md.

From a token's embedding and the text model's hidden state before that token, it predicts the next one.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ggufkit.engine.graph import Graph, Ops, Stack, Step, Tensor, step
from ggufkit.engine.hparams import Hparams
from ggufkit.families.layers import decoder
from ggufkit.families.spec import Stored, Weight
from ggufkit.families.table import Embedding, FeedForward, Head, Norm, Table, only
from ggufkit.format import model

MODULE = "mtp"  # in a checkpoint
LAYER = f"{MODULE}.layers.0"
NORM = f"{MODULE}.norm.weight"
COUNT_KEY = "nextn_predict_layers"

_VOCABULARY = "hidden_size vocab_size"
WEIGHTS = {
    "blk.{n}.nextn.eh_proj.weight": FeedForward("mtp.fc.weight", "2*hidden_size hidden_size"),
    "blk.{n}.nextn.enorm.weight": Norm("mtp.pre_fc_norm_embedding.weight"),
    "blk.{n}.nextn.hnorm.weight": Norm("mtp.pre_fc_norm_hidden.weight"),
    "blk.{n}.nextn.embed_tokens.weight": Embedding(None, _VOCABULARY, optional=True),
    "blk.{n}.nextn.shared_head_head.weight": Head(None, _VOCABULARY, optional=True),
    "blk.{n}.nextn.shared_head_norm.weight": Norm(NORM, optional=True),
}


def is_prediction(hparams: Hparams) -> bool:
    """These layers are numbered after the model's own, in a draft and in llama.cpp's converter's files."""
    return hparams.layer >= hparams.layers - hparams.count(COUNT_KEY, 0)


UNUSED = only(is_prediction, WEIGHTS)  # which llama.cpp's converter writes, whether or not they can draft


def own_layers(*steps: Step) -> tuple[Step, ...]:
    """The steps, for the layers that are the text model's."""
    return tuple(each.only(lambda layer: not is_prediction(layer)) for each in steps)


@dataclass(frozen=True)
class _InModule:
    """A checkpoint's tensors, with the prediction layer's under the names of an ordinary layer's."""

    stored: Stored

    def __contains__(self, name: str) -> bool:
        return name.replace(decoder.LAYER, LAYER) in self.stored

    def take(self, name: str) -> model.Tensor:
        return self.stored.take(name.replace(decoder.LAYER, LAYER))


def draft_table(text: Mapping[str, Weight]) -> Table:
    """From the text model's table. The tensors outside the layers are taken from that model."""

    def in_module(weight: Weight) -> Weight:
        if weight.source is None:
            return weight
        return replace(
            weight, source=lambda stored, at: weight.assemble(_InModule(stored), at), transform=None
        )

    ends = {name: replace(weight, source=None) for name, weight in text.items() if "{n}" not in name}
    return ends | only(is_prediction, {name: in_module(text[name]) for name in text if name not in ends})


def _own(m: Ops, name: str, shared: str) -> str:
    """The layer's own tensor, or else the one that it shares with the text model."""
    own = f"blk.{m.hparams.layers - 1}.nextn.{name}"
    return own if m.has(own) else shared


@step()
def _embed(m: Ops, ids: Tensor) -> Tensor:
    """The embeddings, and beside them the text model's hidden states, which the chunk's span holds."""
    embeddings = m.embed(_own(m, "embed_tokens", "token_embd"), ids)
    return m.concat(embeddings, m.with_spans(embeddings))


@step("nextn.eh_proj")
def _project(m: Ops, x: Tensor) -> Tensor:
    embeddings, states = x.chunk(2, dim=-1)
    normed = m.rms_norm("nextn.enorm", embeddings), m.rms_norm("nextn.hnorm", states)
    return m.linear("nextn.eh_proj", m.concat(*normed))


@step()
def _final_norm(m: Ops, x: Tensor) -> Tensor:
    return m.rms_norm(_own(m, "shared_head_norm", "output_norm"), x)


@step("output")
def _head(m: Ops, x: Tensor) -> Tensor:
    return m.linear(_own(m, "shared_head_head", "output" if m.has("output") else "token_embd"), x)


def draft_graph(*layer: Step) -> Graph:
    steps = tuple(each.only(is_prediction) for each in (_project, *layer))
    return Graph((Stack(_embed, steps, _final_norm),), _head)
