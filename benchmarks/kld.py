"""A file's KL divergence from the F16 one in each chunk of several texts. No chunk is scored twice."""

import json
import shutil
import sys
from pathlib import Path

from benchmarks import engine_scores, perplexity
from benchmarks.sources import SETS
from benchmarks.texts import write_text
from benchmarks.workspace import digest, in_child, key_of, progress, write_json
from ggufkit.format.reader import read_model

CONTEXT = 512
_ENGINE_CHUNKS = 32  # in one pass, which decodes all weights once


def add_options(parser):
    parser.add_argument("--set", choices=SETS, default="scored", help="choose settings on `tuning` only")
    parser.add_argument("--score", nargs="+", type=Path, help="other texts, in place of a set")
    parser.add_argument("--scored-chunks", type=int, default=8, help="of each text")
    parser.add_argument(
        "--scorer",
        choices=("llama-perplexity", "engine", "engine-all"),
        help="`engine` scores as `gguf eval` does, and `engine-all` the first half of each chunk too "
        "(default: llama-perplexity, or the engine for an encoder-decoder)",
    )


def cut_texts(space):
    """Each text's chunks of token ids, with special tokens parsed."""
    from ggufkit.corpus.chunks import cut_chunks
    from ggufkit.corpus.texts import read_texts
    from ggufkit.runtime.progress import Reporter

    options, model = space.options, read_model(space.f16)
    paths = options.score or [write_text(space, name) for name in SETS[options.set]]
    if len({path.stem for path in paths}) < len(paths):
        sys.exit("Two of the texts have the same name.")
    settings = {
        "size": CONTEXT,
        "limit": options.scored_chunks,
        "parse_special": True,
        "for_evaluation": True,
    }
    texts = read_texts(paths, (), Reporter(), None, for_evaluation=True)
    return {
        path.stem: cut_chunks([text], model, Reporter(), **settings)
        for path, text in zip(paths, texts, strict=True)
    }


class Scorer:
    def __init__(self, space):
        self.space = space
        self.folder = space.folder / f"scores-{digest(space.f16)}"
        if space.options.fresh:
            shutil.rmtree(self.folder, ignore_errors=True)
        is_decoder = read_model(space.f16).purpose == "decoder"
        self.name = space.options.scorer or ("llama-perplexity" if is_decoder else "engine")
        if self.name == "llama-perplexity" and not is_decoder:
            sys.exit("llama-perplexity scores only decoders. Pass --scorer engine.")
        self.texts = in_child(cut_texts, space)

    def __str__(self):
        chunks = sum(map(len, self.texts.values()))
        return f"{self.name} on {chunks} chunks of {CONTEXT} tokens from {len(self.texts)} texts"

    def divergences(self, file):
        """Each text's name, and the mean KLD of each of its chunks."""
        space = self.space

        def by_llama_perplexity(chunks):
            bases = self.base_logits(chunks)
            return perplexity.divergences(space.llama, file, chunks, bases, space.threads)

        def by_engine(chunks):
            arguments = file, space.f16, chunks, self.folder / "states", self.name == "engine-all"
            return in_child(engine_scores.divergences, *arguments, space.threads)

        if self.name == "llama-perplexity":
            return self.each_chunk(self.name, file, self.texts, by_llama_perplexity, perplexity.CHUNKS)
        return self.each_chunk(self.name, file, self.texts, by_engine, _ENGINE_CHUNKS)

    def base_logits(self, chunks):
        """For each chunk, the path of the F16 file's log-probabilities."""
        space, paths = self.space, [self.folder / "logits" / f"{key_of(chunk)}.npz" for chunk in chunks]
        if missing := {path: chunk for path, chunk in zip(paths, chunks, strict=True) if not path.exists()}:
            in_child(perplexity.write_bases, space.llama, space.f16, missing, space.threads)
        return paths

    def each_chunk(self, kind, file, texts, compute, at_once):
        """`compute` gives a result for each chunk of a list. Each is kept for that file and chunk."""
        path = self.folder / f"{kind}-{digest(file)}.json"
        kept = json.loads(path.read_bytes()) if path.exists() else {}
        missing = [chunk for chunks in texts.values() for chunk in chunks if key_of(chunk) not in kept]
        if missing:
            progress(f"Running {file} on {len(missing)} chunks for {kind}")
        for start in range(0, len(missing), at_once):
            group = missing[start : start + at_once]
            kept |= dict(zip(map(key_of, group), compute(group), strict=True))
            write_json(path, kept)
        return {name: [kept[key_of(chunk)] for chunk in chunks] for name, chunks in texts.items()}
