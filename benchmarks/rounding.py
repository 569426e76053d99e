"""What llama.cpp's rounding of activations adds to a file's KL divergence.

Its CPU backend rounds them to 8 bits before each quantized matmul. Its BLAS backend does not, but takes only
batches of 32 tokens or more. So the size of the batch turns the rounding on and off. conda-forge's
CPU backend is over twenty times as slow as its BLAS one, so give this few tokens.
"""

import sys

import numpy as np

from benchmarks.kld import CONTEXT
from benchmarks.perplexity import LOWEST, log_softmax, read_base, scored_logits
from benchmarks.ratios import mean_divergence, ratio
from benchmarks.workspace import heading, in_child, row

_BLAS_BATCH = 32


def _divergence(p, q):
    return float((np.exp(p) * (p - q) * (p > LOWEST)).sum(-1).mean())


def divergences(llama, file, chunks, bases, threads):
    """For each chunk: the KLD from F16 without rounding and with it, and of the one run from the other."""
    results = []
    with llama.load(file) as model:
        for chunk, path in zip(chunks, bases, strict=True):
            exact = log_softmax(scored_logits(model, chunk, threads))
            rounded = log_softmax(scored_logits(model, chunk, threads, micro_batch=_BLAS_BATCH // 2))
            base = read_base(path)
            results.append(
                [_divergence(base, exact), _divergence(base, rounded), _divergence(exact, rounded)]
            )
    return results


def report(scorer, entries, tokens):
    """On the whole chunks among the first `tokens` of each text, or else on a shorter chunk."""
    space, count = scorer.space, max(tokens // CONTEXT, 1)
    if tokens < _BLAS_BATCH:
        sys.exit(f"--rounding needs at least {_BLAS_BATCH} tokens.")
    texts = {name: [chunk[:tokens] for chunk in chunks[:count]] for name, chunks in scorer.texts.items()}
    if "BLAS" not in space.llama.run("llama-perplexity", "--list-devices").stdout:
        sys.exit("This llama.cpp has no BLAS backend, so it always rounds.")

    def scores(file):
        def compute(chunks):
            return in_child(divergences, space.llama, file, chunks, scorer.base_logits(chunks), space.threads)

        found = scorer.each_chunk("rounding", file, texts, compute, at_once=4)
        return [
            {name: [each[part] for each in chunks] for name, chunks in found.items()} for part in range(3)
        ]

    heading("Size", "File", "KLD", "With rounding", "Rounding alone", "Ratio", "With rounding")
    for entry in entries:
        ours, theirs = scores(entry.file.path), scores(entry.baseline.path)
        ratios = ["", ""] if entry.is_baseline else map(ratio, ours[:2], theirs[:2])
        row(entry.preset, entry.title, *(f"{mean_divergence(part):.5f}" for part in ours), *ratios)
