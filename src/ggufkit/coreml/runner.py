"""Running a folder's packages on some tokens, with the calls that ANEMLL's runners make."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ggufkit.coreml.executor import Executor
from ggufkit.coreml.layout import INFER, PACKAGE, PREFILL, Meta
from ggufkit.format.model import Floats
from ggufkit.runtime.checks import NotRunError


def _calls(meta: Meta, length: int, prompt: int) -> list[tuple[str, range]]:
    """Prefill takes whole batches, and decoding starts again at the prompt's last token."""
    batches = [
        (PREFILL, range(start, start + meta.batch_size)) for start in range(0, prompt, meta.batch_size)
    ]
    return batches + [(INFER, range(position, position + 1)) for position in range(prompt - 1, length)]


def call_count(meta: Meta, length: int, prompt: int) -> int:
    return len(_calls(meta, length, prompt)) * meta.num_chunks


def run_folder(
    folder: Path, meta: Meta, ids: Sequence[int], prompt: int, advance: Callable[[int], None] = lambda _: None
) -> Floats:
    """The logits after the first `prompt` tokens, and after each later one. One chunk is open at a time."""
    calls = _calls(meta, len(ids), prompt)
    embeddings, hidden = Executor(folder / f"{meta.embeddings}{PACKAGE}"), []
    for function, positions in calls:
        known = ids[:prompt] if function == PREFILL else ids
        tokens = [known[position] if position < len(known) else 0 for position in positions]
        hidden.append(embeddings.run(None, {"input_ids": np.array([tokens], np.int32)}, {})["hidden_states"])
    states: dict[str, Any] = {}
    for stem in meta.chunks:
        chunk = Executor(folder / f"{stem}{PACKAGE}")
        for index, (function, positions) in enumerate(calls):
            inputs = _chunk_inputs(positions, meta.context_length) | {"hidden_states": hidden[index]}
            hidden[index] = chunk.run(function, inputs, states)["output_hidden_states"]
            advance(1)
    head, names = (
        Executor(folder / f"{meta.head}{PACKAGE}"),
        [f"logits{n + 1}" for n in range(meta.split_lm_head)],
    )
    rows = []
    for last in hidden[prompt - 1 - len(ids) :]:
        outputs = head.run(None, {"hidden_states": last}, {})
        if not outputs.keys() >= set(names):
            raise NotRunError(f"The head gives {', '.join(outputs)}, and no logits to compare.")
        rows.append(np.concatenate([outputs[name].reshape(-1) for name in names]))
    return np.array(rows, np.float32)


def _chunk_inputs(positions: range, context: int) -> dict[str, Any]:
    ids = np.array(positions, np.int32)
    mask = np.where(np.arange(context) <= ids[:, None], 0, -np.inf).astype(np.float16)
    return {"position_ids": ids, "causal_mask": mask[None, None], "current_pos": ids[:1]}
