"""An adapter's files, from PEFT, Tinker or MLX, read as what it changes in each module."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ggufkit.format.model import FLOAT_TYPES, Tensor
from ggufkit.runtime.errors import GgufkitError, listing
from ggufkit.sources.hub.tensors import HubTensors
from ggufkit.sources.location import Repository
from ggufkit.sources.lora.config import MERGE_WITH_PEFT, LoraConfig, check_config
from ggufkit.sources.lora.mlx import FUSE_WITH_MLX, MLX_WEIGHTS, peft_config, with_peft_names
from ggufkit.sources.weights.remote import first_pickle, open_remote
from ggufkit.sources.weights.state_dict import read_file, without_wrappers

Roles = dict[str, Tensor]  # one module's tensors, by the keys of _ROLES

ADAPTER_CONFIG = "adapter_config.json"
_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# A state dict that did not pass through PEFT's saving still has the adapter's name, `default`, in it.
_ROLES = {
    "A": r"lora_A(\.default)?\.weight",
    "B": r"lora_B(\.default)?\.weight",
    "B_bias": r"lora_B(\.default)?\.bias",
    "embedding_A": r"lora_embedding_A(\.default)?",
    "embedding_B": r"lora_embedding_B(\.default)?",
    "magnitude": r"lora_magnitude_vector(\.default)?(\.weight)?",
    "token_rows": r"token_adapter\.trainable_tokens_delta(\.default)?",
}
_ROLE = re.compile(rf"(?P<module>.+?)\.({'|'.join(f'(?P<{role}>{end})' for role, end in _ROLES.items())})")
_TRAINED_COPY = re.compile(r"\.modules_to_save(\.default)?(?=\.)")
_PEFT_WRAPPERS = re.compile(r"\.(base_layer|token_adapter|original_module)(?=\.)")
# Tinker's head and its gpt-oss attention, and Unsloth's gpt-oss router.
_OTHER_NAMES = {
    r"^(.*\.)?unembed_tokens(?=\.|$)": "lm_head",
    r"(layers\.\d+)\.attn(?=\.[qkvo]_proj)": r"\1.self_attn",
    r"\.router\.linear(?=\.|$)": ".router",
}
_LOW_RANK_SETS = ({"A", "B"}, {"A", "B", "B_bias"}, {"embedding_A", "embedding_B"})


@dataclass(frozen=True)
class AdapterWeights:
    """`modules` holds each module's tensors by role, and `saved` the tensors that replace the base's.

    A module that is wrapped once for each of its parameters appears again with `.base_layer` added.
    `trained_as` has the trainer's name for each module that has another name in transformers.
    """

    modules: dict[str, Roles]
    saved: dict[str, Tensor]
    trained_as: dict[str, str]


@dataclass(frozen=True)
class Adapter:
    repository: Repository
    config: LoraConfig
    is_mlx: bool = False
    headers_only: bool = False  # a weight file on the Hub stays there

    @cached_property
    def path(self) -> Path:
        """The weight file, downloaded if need be."""
        if self._is_remote:
            return Path(str(self.repository), self._name)
        return self.repository.fetch_named(self._name)[0]

    @property
    def _is_remote(self) -> bool:
        return self.headers_only and self.repository.lacks([self._name]) and not first_pickle([self._name])

    @cached_property
    def _name(self) -> str:
        repository = self.repository
        if name := next(filter(repository.has, [MLX_WEIGHTS] if self.is_mlx else _WEIGHT_FILES), None):
            return name
        if self.is_mlx:
            raise GgufkitError(
                f"{repository} has MLX's {ADAPTER_CONFIG}, but no {MLX_WEIGHTS}.",
                repository.offline_hint or "If training was cut short, give its last saved file that name.",
            )
        raise GgufkitError(
            f"{repository} has an {ADAPTER_CONFIG}, but neither {' nor '.join(_WEIGHT_FILES)}.",
            repository.offline_hint or "Save the adapter with PEFT's `save_pretrained`.",
        )

    @cached_property
    def weights(self) -> AdapterWeights:
        if self._is_remote:
            tensors = open_remote(HubTensors(self.repository, self._name))
        else:
            tensors = read_file(self.path, self.repository.reporter)
        self._check_values(tensors)
        modules: dict[str, Roles] = {}
        saved, originals, trained_as = {}, {}, {}
        for stored_name, tensor in (with_peft_names(tensors) if self.is_mlx else tensors).items():
            name = without_wrappers(stored_name)
            if match := _ROLE.fullmatch(name):
                role = next(role for role in _ROLES if match[role])
                if (module := _transformers_name(match["module"])) != match["module"]:
                    trained_as[module] = match["module"]
                if modules.setdefault(module, {}).setdefault(role, tensor) is not tensor:
                    raise self.error(f"changes {module} twice, under two names", "Save the adapter again.")
            elif ".original_module." in name:
                originals[_transformers_name(_PEFT_WRAPPERS.sub("", name))] = tensor
            else:
                saved[_transformers_name(_PEFT_WRAPPERS.sub("", _TRAINED_COPY.sub("", name)))] = tensor
        for module, roles in modules.items():
            self._check_roles(module, set(roles) - {"token_rows"})
        return AdapterWeights(modules, originals | saved, trained_as)

    def error(self, problem: str, hint: str | None = None) -> GgufkitError:
        if hint is None:
            hint = FUSE_WITH_MLX if self.is_mlx else MERGE_WITH_PEFT
        return GgufkitError(f"{self.path} {problem}.", hint)

    def _check_values(self, tensors: dict[str, Tensor]) -> None:
        if not tensors or not all(tensor.weight_count for tensor in tensors.values()):
            raise self.error(
                "is empty, or has tensors without values",
                "That happens when a model is saved while DeepSpeed or FSDP has it sharded. Gather it first.",
            )
        if packed := [name for name, tensor in tensors.items() if tensor.type not in FLOAT_TYPES]:
            raise self.error(f"has tensors that are not 16-bit or 32-bit floats: {listing(packed)}")

    def _check_roles(self, module: str, roles: set[str]) -> None:
        if roles and roles - {"magnitude"} not in _LOW_RANK_SETS:
            raise self.error(f"has only part of the LoRA tensors of {module}", "Save the adapter again.")
        if roles and ("magnitude" in roles) != self.config.flag("use_dora", False):
            raise self.error(
                f"{'has' if 'magnitude' in roles else 'lacks'} a DoRA magnitude for {module}, "
                f"against {'fine_tune_type' if self.is_mlx else 'use_dora'} in {ADAPTER_CONFIG}",
                "Use the configuration that was saved with these weights.",
            )


def _transformers_name(name: str) -> str:
    for other, usual in _OTHER_NAMES.items():
        name = re.sub(other, usual, name)
    return name


def read_adapter(repository: Repository) -> Adapter:
    config = LoraConfig.read(repository.folder / ADAPTER_CONFIG)
    has_mlx_config = "peft_type" not in config and ("lora_parameters" in config or "fine_tune_type" in config)
    if has_mlx_config or (repository.has(MLX_WEIGHTS) and not any(map(repository.has, _WEIGHT_FILES))):
        return Adapter(repository, peft_config(config), is_mlx=True)
    check_config(config, repository.reporter)
    return Adapter(repository, config)
