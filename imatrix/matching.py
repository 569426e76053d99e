"""Whether an imatrix belongs to a model, and the keys in which a quantized model records its imatrix."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from ggufkit.format.metadata import IMATRIX_PREFIX, Metadata, string, u32
from ggufkit.format.model import Floats, Model, TensorInfo
from ggufkit.imatrix.prediction import prediction_prefixes
from ggufkit.imatrix.statistics import Imatrix
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.paths import base_name

_EMBEDDING = "token_embd.weight"
CALIBRATED = "computed by ggufkit"  # stands where an imatrix's file name would


def fingerprint(model: Model) -> str:
    """A digest of the norm weights, which every conversion and quantization leaves as they were.

    So does LoRA, and its base's imatrix is accepted for it. llama.cpp's own formats do not name the model.
    """
    digest = hashlib.sha256()
    for name in sorted(model.tensors):
        if name.endswith("_norm.weight"):
            digest.update(name.encode("utf-8", "surrogateescape"))
            digest.update(model.tensors[name].values().tobytes())
    return digest.hexdigest()[:32]


def check_belongs(imatrix: Imatrix, path: Path, model: Model, allow_other: bool) -> None:
    shared = [name for name in imatrix.entries if name in model.tensors]
    hint = "Compute one for this model, with `gguf imatrix` or --calibrate."
    if not shared:
        raise GgufkitError(f"The importance matrix {path} matches no tensor of this model.", hint)
    for name in shared:
        size, needed = imatrix.entries[name].sums.size, _column_count(model.tensors[name])
        if size != needed and name != _EMBEDDING:
            found = f"it has {size:,} values for {name}, which needs {needed:,}"
            raise GgufkitError(f"The importance matrix {path} is of another model: {found}.", hint)
    if imatrix.fingerprint and not allow_other and not _may_have(model, imatrix.fingerprint):
        raise GgufkitError(
            f"The importance matrix {path} was computed on another model: "
            "the shapes are the same, but the norm weights differ.",
            f"{hint}\nIf this is a fine-tune of that model, --allow-other-imatrix uses it all the same.",
        )


def _may_have(model: Model, digest: str) -> bool:
    """A checkpoint's leaves out its prediction layer. So a draft has none of the norms that would tell."""
    if model.purpose == "draft" or digest == fingerprint(model):
        return True
    layers = prediction_prefixes(model.tensors)
    # Release 0.1.0 folded no scale into a norm.
    own = {name: t.unfolded or t for name, t in model.tensors.items() if not name.startswith(layers)}
    return digest == fingerprint(Model(model.metadata, own))


def importance_for(imatrix: Imatrix, model: Model) -> dict[str, Floats]:
    """Mean squared inputs, [expert, column], for each tensor of the model that has an entry."""
    return {
        name: entry.means().reshape(-1, model.tensors[name].row_length)
        for name, entry in imatrix.entries.items()
        if name in model.tensors and entry.sums.size == _column_count(model.tensors[name])
    }


def _column_count(tensor: TensorInfo) -> int:
    return tensor.row_length * tensor.matrix_count


def check_same_model(parts: Sequence[tuple[Path, Imatrix]]) -> None:
    owners = {imatrix.fingerprint: str(path) for path, imatrix in parts if imatrix.fingerprint}
    if len(owners) > 1:
        raise GgufkitError(
            f"These imatrices were computed on different models: {', '.join(owners.values())}.",
            "To merge them all the same, pass --allow-other-imatrix.",
        )


def provenance_keys(imatrix: Imatrix, file: str, entries: int) -> Metadata:
    """Only base names are recorded, because the model gets published and local folders should not."""
    keys = Metadata({"file": string(base_name(file))})
    if imatrix.datasets:
        keys["dataset"] = string(", ".join(imatrix.datasets))
    keys["entries_count"] = u32(entries)
    if imatrix.chunk_count:
        keys["chunks_count"] = u32(imatrix.chunk_count)
    return Metadata((IMATRIX_PREFIX + key, value) for key, value in keys.items())
