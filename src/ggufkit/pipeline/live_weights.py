"""What `save_pretrained` would store of a model in memory, without storing or copying its weights."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ggufkit.format.model import Tensor
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.weights.in_memory import read_state_dict

_SHARD_SIZE = "2GB"  # what saving copies from a GPU at once


class _KeepViews(TorchFunctionMode):
    """transformers makes each piece of a fused tensor contiguous, which would copy every expert."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return args[0] if func is torch.Tensor.contiguous else func(*args, **(kwargs or {}))


def store_model(
    model: Any, state: Mapping[str, Any] | None, folder: Path, needs_files: bool, reporter: Reporter
) -> dict[str, Tensor] | None:
    """Writes its configs and gives its tensors, or else saves all of it. `state` replaces its state dict."""
    if not needs_files:
        whole = dict(model.state_dict() if state is None else state)
        if not (obstacle := _obstacle(model, whole)) and (stored := _as_saved(model, whole)):
            _save_configs(model, folder)
            return read_state_dict(stored, reporter)
        reason = obstacle or "this version of transformers offers no other way"
        reporter.note(f"The model is saved to disk first, because {reason}.")
    model.save_pretrained(folder, state_dict=state, max_shard_size=_SHARD_SIZE)
    return None


def _obstacle(model: Any, state: Mapping[str, Any]) -> str | None:
    if getattr(model, "hf_quantizer", None):
        return "it is quantized"
    if getattr(model, "_hf_peft_config_loaded", False):
        return "it holds an adapter from `add_adapter` or `load_adapter`"
    # A subclass, such as DTensor or torchao's, may hold other bytes than its type and shape say.
    if any(
        type(values) not in (torch.Tensor, torch.nn.Parameter) or values.is_meta for values in state.values()
    ):
        return "some of its weights are offloaded, sharded or quantized"
    return None


def _as_saved(model: Any, state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor] | None:
    """Only transformers knows how its tensors in memory map to a checkpoint's, so these are its own steps."""
    try:
        from transformers.core_model_loading import revert_weight_conversion
        from transformers.modeling_utils import remove_tied_weights_from_state_dict
    except ImportError:
        return None
    ignored = getattr(model, "_keys_to_ignore_on_save", None) or ()
    state = remove_tied_weights_from_state_dict({k: v for k, v in state.items() if k not in ignored}, model)
    try:
        with _KeepViews():
            return dict(revert_weight_conversion(model, dict(state)))
    except RuntimeError:  # a step needs its input contiguous
        return dict(revert_weight_conversion(model, state))


def _save_configs(model: Any, folder: Path) -> None:
    config = deepcopy(model.config)
    config.dtype = str(model.dtype).removeprefix("torch.")
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    if getattr(model, "_auto_class", None):
        from transformers.dynamic_module_utils import custom_object_save

        folder.mkdir(parents=True, exist_ok=True)
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
