"""Stock llama-perplexity's KL divergence for chunks of token ids.

It reads a special token in a text as plain characters, which would garble a chat. But when it compares, it
takes the ids from the file of base logits. So that file is written here, from llama.cpp's library.
"""

import re
import struct
import tempfile

import numpy as np

from benchmarks.workspace import whole

# In one process. It prints running means to five decimals, which give the fourth chunk's own to 0.00004.
CHUNKS = 4
LOWEST = -16  # log-probabilities below this are neither stored nor counted
_PROGRAMS_SETTINGS = {"flash_attention": -1, "key_type": 1, "value_type": 1}  # automatic, and an F16 cache


def scored_logits(model, chunk, threads, **settings):
    """At the positions that llama-perplexity scores."""
    logits = model.logits(chunk, threads=threads, batch_threads=threads, **_PROGRAMS_SETTINGS, **settings)
    return logits[len(chunk) // 2 : -1]


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _packed(logits):
    """A row is a step and the least log-probability, and then 16 bits for each token, padded to a pair."""
    values, size = log_softmax(logits), logits.shape[1]
    least = np.maximum(values.min(1), values.max(1) + LOWEST)[:, None]
    step = (values.max(1, keepdims=True) - least) / 65535
    layout = [("step", "<f4", 1), ("least", "<f4", 1), ("codes", "<u2", size + size % 2)]
    rows = np.zeros(len(logits), [(name, kind, (count,)) for name, kind, count in layout])
    rows["step"], rows["least"] = step, least
    rows["codes"][:, :size] = np.rint(np.maximum(values - least, 0) / np.where(step, step, 1))
    return rows


def write_bases(llama, reference, chunks, threads):
    """`chunks` are by the paths to write."""
    with llama.load(reference) as model:
        for path, chunk in chunks.items():
            logits = scored_logits(model, chunk, threads)
            with whole(path) as partial:
                np.savez(partial, rows=_packed(logits), vocabulary=logits.shape[1])


def read_base(path):
    """The log-probabilities, [position, token]."""
    with np.load(path) as base:
        rows = base["rows"]
        return rows["least"] + rows["step"] * rows["codes"][:, : base["vocabulary"]].astype(np.float64)


def divergences(llama, file, chunks, bases, threads):
    """Each chunk's mean."""
    context, count = len(chunks[0]), len(chunks)
    with tempfile.NamedTemporaryFile(dir=bases[0].parent) as joined:
        for index, path in enumerate(bases):
            with np.load(path) as base:
                if not index:
                    joined.write(b"_logits_" + struct.pack("<3i", context, int(base["vocabulary"]), count))
                    joined.write(np.array(chunks, "<i4").tobytes())
                joined.write(base["rows"].tobytes())
        joined.flush()
        # The BLAS backend dequantizes all weights for each batch, so all chunks go into one.
        options = ["-c", context, "-b", context * count, "-ub", context * count, "-t", threads]
        options += ["--kl-divergence", "--kl-divergence-base", joined.name, "--no-warmup", "--fit", "off"]
        report = llama.log("llama-perplexity", "-m", file, *options, until="Maximum KLD")
    lines = dict(re.findall(r"(?m)^ *(\d+) +(?:\S+ ± +\S+ +){2}(\S+) ±", report))
    means = [*(lines[str(number)] for number in range(1, count)), re.search(r"Mean +KLD: +(\S+)", report)[1]]
    return np.diff(np.array(means, float) * np.arange(1, count + 1), prepend=0).tolist()
