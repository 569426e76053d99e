"""A draft's logits against those of its source's prediction layer.

transformers does not load that layer. So it is built here from the modules of the text model's class.
"""

import re
from collections.abc import Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ggufkit.engine.batch import Chunks
from ggufkit.engine.machine import Machine
from ggufkit.engine.network import Network
from ggufkit.engine.runner import Runner
from ggufkit.engine.spans import draft_chunk
from ggufkit.engine.weights import load
from ggufkit.families import network_of
from ggufkit.families.config.windows import FULL
from ggufkit.format.model import Model, Tensor
from ggufkit.runtime.checks import Finding
from ggufkit.verify.reference import compare_outputs, sample_chunks
from ggufkit.verify.source_model import SourceModel, in_transformers, quiet_transformers

_IN_LAYER = re.compile(r"(?:^|\.)mtp\.(.+)")
_NORMS = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
_FUSED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def compare_drafts(
    draft: Model, text: Model, weights: Mapping[str, Tensor], base: Path, adapter: Path | None, threads: int
) -> Finding:
    """`text` and `weights` are the source's. Both layers take the hidden states of transformers' model."""
    for package in ("transformers", "peft") if adapter else ("transformers",):
        if not find_spec(package):
            return "not run", f"{package} is not installed: it comes with ggufkit's [verify] extra"
    network, whole = network_of(draft), network_of(text)
    with quiet_transformers(threads):
        chunks = sample_chunks(whole, None)
        source = _SourceDraft(whole, base, adapter, weights, chunks)
        spanned = [draft_chunk(ids, partial(source.states_of, index)) for index, ids in enumerate(chunks)]
        return compare_outputs(network, source, chunks, Runner(network, Machine(threads)).outputs(spanned))


class _SourceDraft(SourceModel):
    """Once it has the hidden states of `chunks`, the prediction layer takes the place of the model's own."""

    def __init__(
        self, text: Network, base: Path, adapter: Path | None, weights: Mapping[str, Tensor], chunks: Chunks
    ) -> None:
        super().__init__(text, base, adapter)
        self._states: list[torch.Tensor] = []
        body = self._body = self._module.get_decoder()
        with in_transformers("run the source"), body.norm.register_forward_pre_hook(self._keep_state):
            for chunk in chunks:
                body(input_ids=torch.tensor([chunk]))
        with in_transformers("build the prediction layer"):
            body.layers = self._layer = self._empty_layer()
            own = {found[1]: tensor for name, tensor in weights.items() if (found := _IN_LAYER.search(name))}
            values = {name: self._values(own, name) for name in self._layer.state_dict()}
            self._layer.load_state_dict(values, assign=True)

    def states_of(self, chunk: int) -> np.ndarray:
        return self._states[chunk][0].float().numpy()

    def outputs(self, chunks: Chunks) -> list[np.ndarray]:
        with in_transformers("run the prediction layer"):
            pairs = zip(chunks, self._states, strict=True)
            return [self._predict(torch.tensor([ids]), states)[0].float().numpy() for ids, states in pairs]

    def _keep_state(self, norm: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        """Build 9222 gives the layer the state before the final norm."""
        self._states.append(inputs[0])

    def _empty_layer(self) -> Any:
        body, config = self._body, self._body.config
        index, size = config.layer_types.index(FULL), config.hidden_size
        with torch.device("meta"):
            norms = {name: type(body.norm)(size, config.rms_norm_eps) for name in _NORMS}
            layers = torch.nn.ModuleList([type(body.layers[index])(config, index)])
            return torch.nn.ModuleDict(
                {"fc": torch.nn.Linear(2 * size, size, False), "layers": layers, **norms}
            )

    def _values(self, own: Mapping[str, Tensor], name: str) -> torch.Tensor:
        if name in own:
            return load(own[name], self.dtype).reshape(own[name].shape[::-1])
        block, _, fused = name.rpartition(".")  # a checkpoint may hold each expert by itself
        experts = (
            torch.cat([self._values(own, f"{block}.{expert}.{part}.weight") for part in _FUSED[fused]])
            for expert in range(self._body.config.num_experts)
        )
        return torch.stack(list(experts))

    def _predict(self, ids: torch.Tensor, states: torch.Tensor) -> Any:
        body, layer, count = self._body, self._layer, ids.shape[1]
        before = torch.cat([torch.zeros_like(states[:, :1]), states[:, :-1]], dim=1)
        halves = layer.pre_fc_norm_embedding(body.embed_tokens(ids)), layer.pre_fc_norm_hidden(before)
        x = layer.fc(torch.cat(halves, dim=-1))
        turns = body.rotary_emb(x, torch.arange(count).expand(3, 1, -1))
        mask = torch.full((1, 1, count, count), -torch.inf, dtype=x.dtype).triu(1)
        x = layer.layers[0](x, position_embeddings=turns, attention_mask=mask)
        return self._module.get_output_embeddings()(layer.norm(x))
