"""Finding the model that an adapter was trained on."""

import os
import re
from contextlib import suppress
from pathlib import Path

from ggufkit.runtime.errors import GgufkitError, UsageError, listing
from ggufkit.runtime.paths import user_path
from ggufkit.runtime.text import read_json_object
from ggufkit.sources.config import Config
from ggufkit.sources.hub.address import HUB_ID, parse_address
from ggufkit.sources.location import Repository, hub_repository, locate
from ggufkit.sources.lora.adapter import Adapter

_BITSANDBYTES = re.compile(r"(-unsloth)?-bnb-[48]bit$", re.I)
_CACHE_FOLDER = re.compile(
    r"models--(?P<owner>[\w.-]+?)--(?P<name>[\w.-]+)[/\\]snapshots[/\\](?P<commit>\w+)"
)
_OWNERLESS_ID = re.compile(r"\w[\w.-]*", re.ASCII)  # the Hub's oldest models, such as gpt2
_POSITION_FIELDS = ("max_position_embeddings", "rope_theta", "rope_scaling", "rope_parameters")
_PASS_BASE = "Name the base model's folder or Hugging Face id with --base."


def locate_base(adapter: Adapter, given: str | Path | None, merge: bool) -> Repository:
    reporter, config = adapter.repository.reporter, adapter.config
    if given is None:
        base: Path | Repository = _named_base(adapter, merge)
    else:
        # The adapter's revision holds for the repository that it names, and for no other.
        same = given == config.fields.get("base_model_name_or_path") and not Path(given).exists()
        base = locate(given, reporter, (config.text("revision", "") or None) if same else None)
    if not isinstance(base, Repository):
        raise UsageError(f"--base takes a checkpoint, and {given} is a file.", _PASS_BASE)
    kind = "an MLX" if adapter.is_mlx else "a LoRA"
    reporter.note(
        f"{adapter.repository} is {kind} adapter{', and is merged into' if merge else ' for'} {base}."
    )
    return base


def _named_base(adapter: Adapter, needs_weights: bool) -> Repository:
    config, reporter = adapter.config, adapter.repository.reporter
    named = config.text("base_model_name_or_path", "").strip()
    if not named:
        raise GgufkitError(f"{config.path} names no base model.", _PASS_BASE)
    if _BITSANDBYTES.search(named):
        # Unsloth publishes each quantized model beside its 16-bit one, which its own merge takes too.
        if named.lower().startswith("unsloth/") and HUB_ID.fullmatch(named):
            with suppress(GgufkitError):
                original = hub_repository(_BITSANDBYTES.sub("", named), None, reporter)
                reporter.note(f"{named} is quantized with bitsandbytes, so its 16-bit original is used.")
                return original
        if needs_weights:
            raise GgufkitError(
                f"{config.path} names the base {named}, whose weights are quantized with bitsandbytes.",
                f"Name the 16-bit model with --base. It is probably {_BITSANDBYTES.sub('', named)}.",
            )
    path, here = user_path(named), adapter.repository.folder
    # MLX's adapters/ lies in the folder where it was run.
    for folder in (path, here / path, *([here.absolute().parent / path] if adapter.is_mlx else [])):
        if os.path.isfile(folder / "config.json") or os.path.isfile(folder / "adapter_config.json"):  # noqa: PTH113
            return Repository(folder, reporter)
    hub_id, revision = named, config.text("revision", "") or None
    if cache := _CACHE_FOLDER.search(named):  # a folder in the cache of the machine that trained it
        hub_id, revision = f"{cache['owner']}/{cache['name']}", cache["commit"]
    elif re.match(r"(https?://)?(huggingface|hf)\.co/", named) and (address := parse_address(named)):
        hub_id, revision = address.repository, address.revision or revision
    if ":" in hub_id or not (HUB_ID.fullmatch(hub_id) or _OWNERLESS_ID.fullmatch(hub_id)):
        raise GgufkitError(
            f"{config.path} names the base {named}, and there is no checkpoint there.", _PASS_BASE
        )
    try:
        return hub_repository(hub_id, revision, reporter)
    except GgufkitError as error:
        raise GgufkitError(
            f"The base that {config.path} names cannot be opened. {error.message}",
            f"{error.hint}\nA copy of it elsewhere can be named with --base.".lstrip(),
        ) from error


def warn_of_own_config(repository: Repository, base: Config) -> None:
    """PEFT never reads a config.json beside an adapter, though a trainer may have extended its context."""
    if not repository.has("config.json"):
        return
    own = read_json_object(repository.folder / "config.json")
    shared = [key for key in _POSITION_FIELDS if own.get(key) is not None and key in base.fields]
    if differing := [key for key in shared if own[key] != base.fields[key]]:
        repository.reporter.warn(
            f"The config.json of {repository} differs from its base's in {listing(differing)}. "
            "As in PEFT, the base's is used. For the other, put it in a copy of the base and pass --base."
        )
