"""An adapter's files, read as what it changes in each module."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ggufkit.format.model import FLOAT_TYPES, Tensor
from ggufkit.runtime.errors import GgufkitError, listing
from ggufkit.runtime.text import read_json_object
from ggufkit.sources.config import Config
from ggufkit.sources.location import Repository
from ggufkit.sources.lora.options import MERGE_WITH_PEFT, check_options
from ggufkit.sources.weights import read_file, without_wrappers

ADAPTER_CONFIG = "adapter_config.json"
_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# A state dict that did not pass through PEFT's saving still has the adapter's name, `default`, in it.
_ROLES = {
    "down": r"lora_A(\.default)?\.weight",
    "up": r"lora_B(\.default)?\.weight",
    "up_bias": r"lora_B(\.default)?\.bias",
    "embedding_down": r"lora_embedding_A(\.default)?",
    "embedding_up": r"lora_embedding_B(\.default)?",
    "magnitude": r"lora_magnitude_vector(\.default)?(\.weight)?",
    "token_rows": r"token_adapter\.trainable_tokens_delta(\.default)?",
}
_ROLE = re.compile(rf"(?P<module>.+?)\.({'|'.join(f'(?P<{role}>{end})' for role, end in _ROLES.items())})")
_TRAINED_COPY = re.compile(r"\.modules_to_save(\.default)?(?=\.)")
_HOLDERS = re.compile(r"\.(base_layer|token_adapter|original_module)(?=\.)")
_LOW_RANK_SETS = ({"down", "up"}, {"down", "up", "up_bias"}, {"embedding_down", "embedding_up"})


@dataclass(frozen=True)
class Changes:
    """`modules` holds each module's tensors by role, and `saved` the tensors that replace the base's.

    A module that is wrapped once for each of its parameters appears again with `.base_layer` added.
    """

    modules: dict[str, dict[str, Tensor]]
    saved: dict[str, Tensor]


@dataclass(frozen=True)
class Adapter:
    repository: Repository
    options: Config

    @cached_property
    def path(self) -> Path:
        """The weight file, downloaded if need be."""
        name = next(filter(self.repository.has, _WEIGHT_FILES), None)
        if name is None:
            raise GgufkitError(
                f"{self.repository} has an {ADAPTER_CONFIG}, but neither {' nor '.join(_WEIGHT_FILES)}.",
                self.repository.offline_hint or "Save the adapter with PEFT's `save_pretrained`.",
            )
        self.repository.fetch_named([name])
        return self.repository.folder / name

    @cached_property
    def changes(self) -> Changes:
        tensors = read_file(self.path, self.repository.reporter)
        self._check_values(tensors)
        modules: dict[str, dict[str, Tensor]] = {}
        saved, originals = {}, {}
        for stored_name, tensor in tensors.items():
            name = without_wrappers(stored_name)
            if match := _ROLE.fullmatch(name):
                role = next(role for role in _ROLES if match[role])
                modules.setdefault(match["module"], {})[role] = tensor
            elif ".original_module." in name:
                originals[_HOLDERS.sub("", name)] = tensor
            else:
                saved[_HOLDERS.sub("", _TRAINED_COPY.sub("", name))] = tensor
        for module, roles in modules.items():
            self._check_roles(module, set(roles) - {"token_rows"})
        return Changes(modules, originals | saved)

    def error(self, problem: str, hint: str = MERGE_WITH_PEFT) -> GgufkitError:
        return GgufkitError(f"{self.path} {problem}.", hint)

    def _check_values(self, tensors: dict[str, Tensor]) -> None:
        if not tensors or not all(tensor.weight_count for tensor in tensors.values()):
            raise self.error(
                "is empty, or has tensors without values",
                "That happens when a model is saved while DeepSpeed or FSDP has it split. Gather it first.",
            )
        if packed := [name for name, tensor in tensors.items() if tensor.type not in FLOAT_TYPES]:
            raise self.error(f"has tensors that are not 16-bit or 32-bit floats: {listing(packed)}")

    def _check_roles(self, module: str, roles: set[str]) -> None:
        if roles and roles - {"magnitude"} not in _LOW_RANK_SETS:
            raise self.error(f"has only part of the LoRA tensors of {module}", "Save the adapter again.")
        if roles and ("magnitude" in roles) != self.options.flag("use_dora", False):
            raise self.error(
                f"{'has' if 'magnitude' in roles else 'lacks'} a DoRA magnitude for {module}, "
                f"against use_dora in {ADAPTER_CONFIG}",
                "Use the configuration that was saved with these weights.",
            )


def read_adapter(repository: Repository) -> Adapter:
    path = repository.folder / ADAPTER_CONFIG
    options = Config(path, read_json_object(path))
    check_options(options)
    return Adapter(repository, options)
