"""Adapters that touch a tower are merged into the projector, whichever names they and their base have."""

import re
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from fixtures.adapters import load_model, save_adapter
from fixtures.projectors import all_cases
from ggufkit.convert.options import MMPROJ, Parts
from ggufkit.convert.tensors import is_in_tower
from ggufkit.pipeline.source import open_parts
from ggufkit.pipeline.specs import Source
from ggufkit.runtime.progress import Reporter

CASES = {label.partition("-")[0]: case for label, case in reversed(all_cases().items())}  # one of each tower
LAYERS = (torch.nn.Linear, torch.nn.Conv2d, torch.nn.Conv3d)
AS_TRANSFORMERS_4 = {
    r"model\.model\.language_model\.": "model.language_model.model.",
    r"model\.model\.vision_tower\.(vision_model\.)?": "model.vision_tower.vision_model.",
    r"model\.model\.(visual|multi_modal_projector)\.": r"model.\1.",
}
UNDER_THE_TEXT_MODEL = {r"model\.model\.(?!language_model|text_model)": "model.model.language_model."}


def tensors_of(folder, base=None):
    parts = open_parts(Source(folder, base=base, parts=Parts.of(None, False)), Reporter())
    assert MMPROJ in parts
    return {(part, name): t.values() for part, model in parts.items() for name, t in model.tensors.items()}


def renamed(adapter, folder, changes):
    tensors = load_file(adapter / "adapter_model.safetensors")
    for old, new in changes.items():
        tensors = {re.sub(old, new, name): tensor for name, tensor in tensors.items()}
    save_file(tensors, shutil.copytree(adapter, folder) / "adapter_model.safetensors")
    return folder


def saved_beside(model, base, folder, **options):
    """With the base's tokenizer and processor."""
    model.save_pretrained(shutil.copytree(base, folder), **options)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_the_merged_projector_is_pefts(tmp_path, case):
    base = CASES[case].save(tmp_path / "base")
    model = load_model(base)
    in_memory = saved_beside(model, base, tmp_path / "names of 5", save_original_format=False)
    inner = {name: module for name, module in model.named_modules() if name != "lm_head"}
    *adapted, whole = (
        name for name, layer in inner.items() if isinstance(layer, LAYERS) and is_in_tower(name)
    )
    norm = next(name for name, layer in inner.items() if "Norm" in type(layer).__name__ and is_in_tower(name))
    in_text = next(name for name in inner if name.endswith("q_proj") and not is_in_tower(name))
    options = {"target_modules": [*adapted, in_text], "modules_to_save": [whole, norm]}
    trained = save_adapter(adapter := tmp_path / "lora", model, use_dora=case == "idefics3", **options)
    expected = tensors_of(saved_beside(trained.merge_and_unload(), base, tmp_path / "merged"))
    for folder, on in (
        (adapter, base),
        (renamed(adapter, tmp_path / "names of 4", AS_TRANSFORMERS_4), in_memory),
        (renamed(adapter, tmp_path / "nested", UNDER_THE_TEXT_MODEL), base),
    ):
        got = tensors_of(folder, on)
        assert got.keys() == expected.keys()
        for key, values in expected.items():
            np.testing.assert_allclose(got[key], values, 1e-5, 1e-6, err_msg=str(key))
