"""A model in memory is read where it is, and gives what transformers' own checkpoint of it gives."""

import hashlib
import shutil

import accelerate
import pytest
import torch
import transformers

import ggufkit
from fixtures.checkpoints import save_checkpoint
from fixtures.comparison import NARROW
from fixtures.simulated_gpu import SimulatedGpu
from ggufkit.pipeline.live_weights import _as_saved, _obstacle
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.weights.in_memory import read_state_dict

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}


def load(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return model, transformers.AutoTokenizer.from_pretrained(folder)


def converted(model, tokenizer, folder):
    """The file's checksum, the notes, and the weight files that were on disk meanwhile."""
    notes, seen = [], set()

    def listen(event):
        notes.append(getattr(event, "text", ""))
        seen.update(folder.rglob("*.safetensors"))

    options = {"tokenizer": tokenizer, "model_name": "Tiny", "on_event": listen, "force": True}
    made = ggufkit.quantize_model(model, "F32", folder / "out.gguf", work_dir=folder, **options)
    return hashlib.sha256(made.path.read_bytes()).hexdigest(), " ".join(notes), seen


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "fields"),
    [("llama", {"tie_word_embeddings": True, "dtype": "bfloat16"}), ("mixtral", EXPERTS), ("gpt2", {})],
)
def test_no_weight_is_saved_or_copied(tmp_path, kind, fields):
    model, tokenizer = load(save_checkpoint(tmp_path / "first", kind, **NARROW, **fields))
    model.name_or_path = ""  # so the file names no base model, as a checkpoint without a card
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(1.5)
    model.save_pretrained(saved := tmp_path / "saved")
    tokenizer.save_pretrained(saved)
    (work := tmp_path / "work").mkdir()
    data, _, seen = converted(model, tokenizer, work)
    assert not seen and data == converted(saved, None, work)[0]
    storages = {values.untyped_storage().data_ptr() for values in model.state_dict().values()}
    assert {v.untyped_storage().data_ptr() for v in _as_saved(model, model.state_dict()).values()} <= storages


@pytest.mark.slow
def test_an_offloaded_model_is_saved_first(tiny_llama, tmp_path):
    model, tokenizer = load(saved := shutil.copytree(tiny_llama, tmp_path / "saved"))
    (work := tmp_path / "work").mkdir()
    model.name_or_path = ""
    places = dict.fromkeys(("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"), "cpu")
    accelerate.dispatch_model(model, places | {"model.layers": "disk"}, offload_dir=tmp_path / "offload")
    data, notes, seen = converted(model, tokenizer, work)
    assert seen and "offloaded" in notes and data == converted(saved, None, work)[0]


def test_a_tensor_subclass_is_not_read_as_plain_bytes():
    class Packed(torch.Tensor):
        pass

    layer = torch.nn.Linear(2, 2)
    assert _obstacle(layer, layer.state_dict()) is None
    assert "quantized" in _obstacle(layer, {"weight": torch.ones(2, 2).as_subclass(Packed)})


def test_rows_of_any_strides_leave_a_gpu_as_they_are_read():
    whole = torch.randn(3, 4, 5, 6).bfloat16()
    views = {"a": whole, "b": whole.permute(1, 3, 0, 2), "c": whole[0, :, 2].T, "d": whole[0, 0, :, 0]}
    with SimulatedGpu() as gpu:
        there = whole.to(gpu.device)
        state = {"a": there, "b": there.permute(1, 3, 0, 2), "c": there[0, :, 2].T, "d": there[0, 0, :, 0]}
        for name, tensor in read_state_dict(state, Reporter()).items():
            start, stop = tensor.row_count // 5, tensor.row_count - tensor.row_count // 4
            gpu.log.clear()
            rows = tensor.read(start, stop)
            expected = views[name].reshape(-1, tensor.row_length)[start:stop].contiguous()
            assert rows.tobytes() == expected.view(torch.int16).numpy().tobytes()
            assert sum(event.nbytes for event in gpu.transfers) == rows.size and gpu.peak == whole.nbytes
