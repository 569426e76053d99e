"""Generated inputs, and the rates of our matmuls. The other benchmarks run these in a child."""

import statistics
import sys
import timeit
from pathlib import Path

import numpy as np


def large_header(path):
    """A vocabulary of Llama 3's size, written by the gguf package."""
    from gguf import GGUFWriter

    writer = GGUFWriter(path, "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list([f"Ġw{number:x}" for number in range(128_000)])
    writer.add_token_types([1] * 128_000)
    writer.add_token_merges([f"Ġw{number // 16:x} {number % 16:x}" for number in range(280_000)])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def first_layers(path, source, layers):
    """With as large a share of the vocabulary, so that the embedding keeps its share of the work."""
    from dataclasses import replace

    from ggufkit.format.metadata import strings, u32
    from ggufkit.format.reader import read_model
    from ggufkit.format.writer import write_unchanged
    from ggufkit.storage.output import Output

    model, layers = read_model(Path(source)), int(layers)
    metadata, rows = model.metadata, model.tensors["token_embd.weight"].row_count
    size = max(2048, rows * layers // model.hparam("block_count"))
    tensors = {
        name: replace(tensor, shape=(tensor.row_length, size))
        if name in ("token_embd.weight", "output.weight")
        else tensor
        for name, tensor in model.tensors.items()
        if not name.startswith("blk.") or int(name.split(".")[1]) < layers
    }
    tokens = [*metadata["tokenizer.ggml.tokens"].data][:size]
    for key, value in [*metadata.items()]:
        if key.endswith("_token_id") and value.data >= size:
            del metadata[key]
        elif key.endswith((".token_type", ".scores")):
            metadata[key] = replace(value, data=value.data[:size])
        elif key.endswith(".merges"):
            kept = set(tokens)
            metadata[key] = strings(m for m in value.data if kept >= {*m.split(" "), m.replace(" ", "")})
    metadata["tokenizer.ggml.tokens"] = strings(tokens)
    metadata[f"{model.architecture}.vocab_size"] = u32(size)
    metadata[f"{model.architecture}.block_count"] = u32(layers)
    write_unchanged(replace(model, tensors=tensors), Output(Path(path)))


def large_vocabulary(folder):
    """46,336 SentencePiece pieces saved as tokenizer.json: bytes, Hangul syllables and words of them."""
    from fixtures.checkpoints import DECODER
    from fixtures.tokenizers import save_sentencepiece_json, write_json
    from ggufkit.vocab.pieces import BYTE_PIECES

    chance = np.random.default_rng(0)
    letters = [chr(code) for code in (*range(0x21, 0x7F), *range(0xAC00, 0xAC00 + 2000))]
    pieces, merges = dict.fromkeys(["<unk>", "<s>", "</s>", *BYTE_PIECES, "▁", *letters]), []
    words = ["▁"]
    while len(pieces) < 46_336:
        stem, letter = words[int(len(words) * chance.random() ** 3)], letters[chance.integers(len(letters))]
        if stem + letter not in pieces:
            pieces[stem + letter] = None
            words.append(stem + letter)
            merges.append((stem, letter))
    size = save_sentencepiece_json(Path(folder), list(pieces), merges)
    write_json(Path(folder) / "config.json", DECODER | {"model_type": "llama", "vocab_size": size})


def expert_checkpoint(folder):
    """A Mixtral of 8.7 GB in bfloat16, one shard for each tensor."""
    import torch
    import transformers
    from safetensors.torch import save_file

    from fixtures.tokenizers import save_byte_level_bpe

    shape = {
        "hidden_size": 2048,
        "intermediate_size": 7168,
        "num_hidden_layers": 12,
        "num_attention_heads": 16,
    }
    config = transformers.MixtralConfig(vocab_size=save_byte_level_bpe(Path(folder)), **shape)
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = {
            name: tensor.shape
            for name, tensor in transformers.MixtralForCausalLM(config).state_dict().items()
        }
    noise = torch.randn(max(shape.numel() for shape in shapes.values()), dtype=torch.bfloat16) * 0.02
    for number, (name, shape) in enumerate(shapes.items(), 1):
        path = Path(folder) / f"model-{number:05}-of-{len(shapes):05}.safetensors"
        save_file({name: noise[: shape.numel()].view(shape)}, path)


def deepseek_checkpoint(folder):
    """DeepSeek-V3 in FP8, as published, with a quarter of its widths and heads, and 3 layers of experts."""
    import torch
    import transformers
    from safetensors.torch import save_file

    from fixtures.families.deepseek import FP8, in_fp8
    from fixtures.tokenizers import save_byte_level_bpe

    save_byte_level_bpe(Path(folder))
    sizes = {"hidden_size": 1792, "intermediate_size": 4608, "moe_intermediate_size": 512}
    sizes |= {"q_lora_rank": 384, "num_attention_heads": 32, "num_key_value_heads": 32, "vocab_size": 32320}
    config = transformers.DeepseekV3Config(**sizes, num_hidden_layers=4, first_k_dense_replace=1)
    with torch.device("meta"):
        state = transformers.DeepseekV3ForCausalLM(config).state_dict()
    config.quantization_config = FP8
    config.save_pretrained(folder)
    torch.manual_seed(0)
    for number, (name, tensor) in enumerate(state.items(), 1):
        shapes = {name: tensor.shape}
        if tensor.ndim == 3:  # transformers fuses the experts, and the published files do not
            block, fused = name.rsplit(".", 1)
            halves = ("down",) if fused == "down_proj" else ("gate", "up")
            shape = tensor.shape[1] // len(halves), tensor.shape[2]
            shapes = {f"{block}.{e}.{half}_proj.weight": shape for e in range(len(tensor)) for half in halves}
        stored = {}
        for part, shape in shapes.items():
            values = torch.randn(shape) * 0.02 + ("norm" in part)
            stored |= in_fp8(part, values.bfloat16())
        save_file(stored, Path(folder) / f"model-{number:05}-of-{len(state):05}.safetensors")


def small_checkpoint(folder, layers, vocabulary=None):
    from fixtures.checkpoints import save_checkpoint

    sizes = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": int(layers)}
    padding = {"vocab_size": int(vocabulary)} if vocabulary else {}
    save_checkpoint(Path(folder), dtype="bfloat16", **sizes, **padding)


def wide_checkpoint(folder, layers):
    from fixtures.checkpoints import save_checkpoint

    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": int(layers)}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 32}
    save_checkpoint(Path(folder), dtype="bfloat16", **sizes, **heads)


def llama_8b_checkpoint(folder, layers, hidden_size=4096, intermediate_size=14336, vocab_size=128256):
    """Llama-3-8B's shape, in bfloat16 throughout. Tokens beyond the small tokenizer's are padding."""
    import torch

    from fixtures.checkpoints import save_checkpoint

    sizes = {"hidden_size": hidden_size, "intermediate_size": intermediate_size, "vocab_size": vocab_size}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    torch.set_default_dtype(torch.bfloat16)
    torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")  # the CPU takes minutes
    save_checkpoint(Path(folder), dtype="bfloat16", num_hidden_layers=int(layers), **sizes, **heads)


def largest_checkpoint(folder, kind):
    """Llama-3-70B or DeepSeek-V3 in 16 bits, as a sparse file."""
    import transformers

    from fixtures.shapes import sparse_checkpoint
    from fixtures.tokenizers import save_byte_level_bpe

    llama = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
    llama |= {"num_attention_heads": 64, "num_key_value_heads": 8}
    save_byte_level_bpe(Path(folder))
    config = transformers.LlamaConfig(**llama) if kind == "llama" else transformers.DeepseekV3Config()
    sparse_checkpoint(Path(folder), config)


def integer_rates():
    """Prints the rates of our int16 and int8 matmuls and of numpy's in float32, on one thread."""
    import torch
    from threadpoolctl import threadpool_limits

    from ggufkit.engine import integers

    torch.set_num_threads(1)
    x, weight = torch.randn(512, 2048), torch.randn(2048, 2048)
    packed = [integers.IntegerMatrix.of(weight, kind) for kind in (torch.int16, torch.int8)]
    ours = [lambda matrix=matrix: integers.matmul(x, matrix) for matrix in packed]
    with threadpool_limits(1):
        for work in (*ours, lambda: x.numpy() @ weight.numpy().T):
            print(2 * len(x) * weight.numel() / statistics.median(timeit.repeat(work, number=1, repeat=9)))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
