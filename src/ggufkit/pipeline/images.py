"""Calibration on images: their tiles for the tower, and prompts with their embeddings for the text model."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, count, islice

from ggufkit.convert.options import MMPROJ, Parts
from ggufkit.corpus.chats import encode_rendered
from ggufkit.corpus.chunks import longest_chunk
from ggufkit.corpus.image_samples import ImageSample, read_image_samples, render_sample, texts_beside
from ggufkit.corpus.images import Picture
from ggufkit.engine.spans import Span, SpannedChunk
from ggufkit.families.projectors import towers_of_model, vision_tower
from ggufkit.families.projectors.pixels import in_prompt, patch_grid, tile_chunk
from ggufkit.families.projectors.spec import Tile, VisionHparams
from ggufkit.format.digest import ContentDigest
from ggufkit.format.model import Model
from ggufkit.pipeline.calibration import CalibrationData, Corpus, tokenize_corpus
from ggufkit.pipeline.scheduler import Scheduler
from ggufkit.pipeline.upstream import Upstream
from ggufkit.quantize.writing import JOB_WEIGHTS
from ggufkit.runtime.errors import GgufkitError, UsageError, problems_error
from ggufkit.runtime.progress import Reporter
from ggufkit.runtime.units import plural
from ggufkit.vocab.llama_cpp.tokenizer import Tokenizer

_IMAGES = 32  # unless --chunks gives another number
_PATCHES = 2048  # of an image. More images are worth more than more of each
_BYTES_PER_PIXEL = 16  # of an image and its copies, while it is decoded
_LONGEST_PROMPT = 4096


def parts_for(corpus: Corpus, parts: Parts) -> Parts:
    """Images need the projector. Those in records are left alone if the user has declined that."""
    has_records = any(text.records for text in corpus.texts) and MMPROJ not in parts.declined
    required = (MMPROJ,) if corpus.options.images else parts.required
    return replace(parts, required=required, may_have_images=has_records)


def calibration_data(
    corpus: Corpus,
    model: Model,
    projector: Model | None,
    scheduler: Scheduler,
    *,
    best_effort: bool = False,
    measures: bool = False,
) -> CalibrationData:
    """Of the text and of any images, whose tiles are its `upstream`. A projector takes only tiles."""
    reporter = scheduler.reporter
    if model.purpose == "projector":
        if not (samples := _samples(corpus, reporter)):
            raise UsageError("A projector is calibrated on images.", "Give a folder of them with --images.")
        return _Tiles(model, samples, scheduler).data
    if not projector or not (corpus.options.images or "vision" in towers_of_model(projector)):
        return tokenize_corpus(corpus, model, reporter, best_effort=best_effort, measures=measures)
    samples = _samples(corpus, reporter)
    corpus = replace(corpus, texts=texts_beside(samples, corpus.texts))
    data = tokenize_corpus(corpus, model, reporter, best_effort=best_effort, measures=measures)
    if not samples:
        return data
    tiles, tokenizer = _Tiles(projector, samples, scheduler), Tokenizer(model.metadata)
    upstream = Upstream(tiles.data, f"Encoding {tiles.description}")
    weights = ContentDigest(projector, JOB_WEIGHTS).digest(1).hex()

    def pieces(sample: ImageSample) -> Iterator[list[int] | Span]:
        parse_special = corpus.options.parse_special
        for part in render_sample(sample, model, reporter, tokenizer=tokenizer, parse_special=parse_special):
            if isinstance(part, str):
                yield list(islice(encode_rendered(part, tokenizer), data.chunk_size))
                continue
            for index, tile in tiles.of_picture[part.digest]:
                origin = f"{weights} {part.digest} {tile}"
                for piece in in_prompt(tiles.tower, tile, tiles.hparams, origin, upstream.reader(index)):
                    yield (
                        piece
                        if isinstance(piece, Span)
                        else tokenizer.encode(piece, add_special=False, parse_special=True)
                    )

    if not data.chunks:
        reporter.note("All the records have images. If the model will read plain text too, add some with -f.")
    longest = min(longest_chunk(model), _LONGEST_PROMPT)
    prompts = [_joined([tokenizer.prefix_ids(), *pieces(sample)], longest) for sample in samples]
    if not any(prompt.spans for prompt in prompts):
        raise GgufkitError(f"No image fits into the model's context of {longest:,} tokens.")
    return replace(
        data,
        chunks=[*data.chunks, *(prompt for prompt in prompts if prompt.spans)],
        datasets=tuple(dict.fromkeys(data.datasets + tiles.data.datasets)),
        description=f"{data.description}, and on {tiles.description}" if data.chunks else tiles.description,
        upstream=upstream,
    )


def _samples(corpus: Corpus, reporter: Reporter) -> list[ImageSample]:
    found, limit = read_image_samples(corpus.options.images, corpus.texts, reporter), corpus.options.chunks
    found = found[corpus.options.from_chunk :]
    totals = accumulate((len(sample.pictures) for sample in found), initial=0)
    used = [
        sample
        for sample, before in zip(found, totals, strict=False)
        if limit == -1 or before < (limit or _IMAGES)
    ]
    if len(used) < len(found) and limit is None:
        reporter.note(f"{_IMAGES} of the images are used. --chunks takes more of them, and of the text.")
    return used


class _Tiles:
    """Each picture's tiles, with their places among the chunks of `data`."""

    def __init__(self, projector: Model, samples: Sequence[ImageSample], scheduler: Scheduler) -> None:
        self.tower = vision_tower(projector)
        if problems := self.tower.tensor_problems(projector, allow_extra=True):
            raise problems_error(f"The projector is not a whole {self.tower.projector_type} one", problems)
        network = self.tower.network(projector)
        assert isinstance(network.hparams, VisionHparams)
        self.hparams = hparams = network.hparams
        pictures, places = {picture.digest: picture for s in samples for picture in s.pictures}, count()
        largest = max(pictures.values(), key=lambda picture: math.prod(picture.size))
        width, height = largest.size
        scheduler.reserve(_BYTES_PER_PIXEL * width * height, f"decoding {largest.name} ({width} × {height})")
        self.of_picture = {
            digest: [(next(places), tile) for tile in self._within_budget(picture, turn)]
            for turn, (digest, picture) in enumerate(pictures.items())
        }
        chunks: list[list[int]] = [
            tile_chunk(tile, hparams, pictures[digest].open, digest)
            for digest, tiles in self.of_picture.items()
            for _, tile in tiles
        ]
        datasets = tuple(dict.fromkeys(sample.dataset for sample in samples))
        self.description = f"{plural(len(pictures), 'image')} from {', '.join(datasets)}"
        self.data = CalibrationData(network, chunks, max(map(len, chunks)), datasets, self.description)

    def _within_budget(self, picture: Picture, turn: int) -> list[Tile]:
        """A tower that takes any size gets a smaller image. Others get the overview and a few tiles."""
        cut = self.tower.tiles
        assert cut, "a vision tower cuts images"
        tiles = cut(self.hparams, picture.size)
        if len(tiles) == 1:
            scale = math.sqrt(_PATCHES / self._patches(tiles[0]))
            width, height = (max(1, int(side * scale)) for side in tiles[0].size)
            return cut(self.hparams, (width, height)) if scale < 1 else tiles
        parts = [tile for tile in tiles if tile.box]
        room = _PATCHES - sum(self._patches(tile) for tile in tiles if not tile.box)
        kept = {parts[(turn + n) % len(parts)] for n in range(max(1, room // self._patches(parts[0])))}
        return [tile for tile in tiles if tile in kept or not tile.box]

    def _patches(self, tile: Tile) -> int:
        return math.prod(patch_grid(tile, self.hparams))


def _joined(pieces: Iterable[list[int] | Span], longest: int) -> SpannedChunk:
    ids: list[int] = []
    spans = []
    for piece in pieces:
        if isinstance(piece, list):
            ids += piece
        elif len(ids) + piece.stop > longest:
            break
        else:
            spans.append(replace(piece, start=len(ids)))
            ids += [0] * piece.stop
    return SpannedChunk(ids[:longest], spans)
