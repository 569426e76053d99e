"""Every vision tower, against both transformers and llama.cpp."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import ggufkit
from fixtures import mtmd
from fixtures.checkpoints import cosines, mean_divergence
from fixtures.projectors import Case, all_cases, picture
from ggufkit.engine.machine import Machine
from ggufkit.engine.network import Role
from ggufkit.engine.runner import Runner
from ggufkit.engine.spans import Span, SpannedChunk
from ggufkit.families import network_of
from ggufkit.families.projectors import vision_tower
from ggufkit.families.projectors.pixels import in_prompt, tile_chunk
from ggufkit.format.reader import read_model
from ggufkit.quantize.sensitivity import Measurements, measure_sensitivities
from ggufkit.runtime.progress import Reporter
from ggufkit.storage.store import Store

pytestmark = pytest.mark.slow

CASES = all_cases()
PROMPT, REPLY = f"The lazy dog {mtmd.MARKER} is Paris", list(range(270, 282))


@dataclass
class Converted:
    case: Case
    checkpoint: Path
    text: Path
    projector: Path
    reference: torch.nn.Module
    inputs: dict
    expected: np.ndarray  # transformers' embeddings of the image

    @property
    def image(self):
        return picture(*self.case.size)

    def tiles(self):
        """The tower, its network, and each tile with its chunk."""
        model = read_model(self.projector)
        tower, network = vision_tower(model), network_of(model)
        tiles = tower.tiles(network.hparams, self.case.size)
        return tower, network, {t: tile_chunk(t, network.hparams, lambda: self.image, "") for t in tiles}

    def rescaled(self, pieces):
        """With the lengths of transformers' embeddings, where build 9222 loses them."""
        for rows in (piece for piece in pieces if self.case.normalised and isinstance(piece, np.ndarray)):
            assert np.square(rows).mean(1) == pytest.approx(1, abs=1e-3)
            rows *= np.sqrt(np.square(self.expected).mean(1, keepdims=True))
        return pieces

    def without_row_breaks(self, pieces):
        """llama.cpp's projector gives a row break's embedding itself, where the prompt has a token."""
        tower, network, tiles = self.tiles()
        rows = np.concatenate([piece for piece in pieces if isinstance(piece, np.ndarray)])
        if not tower.row_break:
            return rows
        [chunk] = tiles.values()
        columns = chunk.spans[0].grid[1] // network.hparams.merge_size
        return rows[np.arange(len(rows)) % (columns + 1) != columns]


@pytest.fixture(scope="module", params=CASES)
def converted(request, tmp_path_factory):
    case, folder = CASES[request.param], tmp_path_factory.mktemp(request.param)
    checkpoint = case.save(folder / "checkpoint")
    file = ggufkit.convert_model(checkpoint, folder, outtype="f32")
    [projector] = [other.path for other in file.other_files if other.purpose == "projector"]
    reference = transformers.AutoModelForImageTextToText.from_pretrained(checkpoint, dtype=torch.float32)
    inputs = case.preprocess(checkpoint, case.seen(picture(*case.size)))
    with torch.no_grad():
        expected = case.features(reference, inputs).numpy()
    return Converted(case, checkpoint, file.path, projector, reference, inputs, expected)


def test_llama_cpp_gives_the_embeddings_of_transformers(converted, llama):
    with mtmd.load(llama, converted.text, converted.projector) as model:
        found = converted.without_row_breaks(converted.rescaled(model.pieces(mtmd.MARKER, converted.image)))
    assert cosines(converted.expected, found).min() > 0.999
    assert np.linalg.norm(found) == pytest.approx(np.linalg.norm(converted.expected), rel=0.01)


def test_our_forward_pass_gives_them_too(converted):
    _, network, tiles = converted.tiles()
    found = np.concatenate(Runner(network, Machine(1)).outputs(list(tiles.values())))
    assert cosines(converted.expected, found).min() > 0.999
    assert np.linalg.norm(found) == pytest.approx(np.linalg.norm(converted.expected), rel=0.01)


def test_the_text_after_an_image_has_the_same_logits_in_all_three(converted, llama):
    tower, network, tiles = converted.tiles()
    outputs = Runner(network, Machine(1)).outputs(list(tiles.values()))
    before, after = PROMPT.split(mtmd.MARKER)
    pieces = [before]
    for tile, rows in zip(tiles, outputs, strict=True):
        pieces += in_prompt(tower, tile, network.hparams, "", lambda rows=rows: rows)
    with mtmd.load(llama, converted.text, converted.projector) as model:
        theirs = converted.rescaled(model.pieces(PROMPT, converted.image))
        in_llama_cpp = model.logits(PROMPT, [converted.image], REPLY, theirs)
        ids, spans = model.text.tokenize(""), []
        for piece in [*pieces, after]:
            if isinstance(piece, Span):
                spans.append(replace(piece, start=len(ids)))
            ids += [0] * piece.stop if isinstance(piece, Span) else model.text.tokenize(piece, False)
    assert len(ids) == sum(map(len, theirs))

    [ours] = Runner(network_of(read_model(converted.text)), Machine(1)).outputs(
        [SpannedChunk(ids + REPLY, spans)]
    )
    marked = torch.tensor([ids + REPLY])
    for span in spans:
        marked[0, span.start : span.stop] = converted.reference.config.image_token_id
    with torch.no_grad():
        inputs = converted.case.inputs(converted.reference, converted.inputs, marked)
        expected = converted.reference(input_ids=marked, **inputs).logits[0, -len(REPLY) :]
    assert mean_divergence(expected, in_llama_cpp) < 1e-3
    assert mean_divergence(expected, ours[-len(REPLY) :]) < 1e-3


def test_a_backward_pass_reaches_every_matrix(converted):
    _, network, tiles = converted.tiles()
    chunks = list(tiles.values())[:2]
    found = measure_sensitivities(
        network, chunks, Machine(1), Store(), Reporter(), hessians=False, for_allocation=False
    )
    matrices = {name for name, role in network.roles.items() if role in (Role.ATTENTION, Role.FEED_FORWARD)}
    assert set(network.layer_matrices) == matrices
    assert {
        name for name, sums in Measurements(found).sensitivities.items() if sums.columns.any()
    } == matrices


def test_llama_cpp_runs_it_quantized(converted, llama, tmp_path):
    file = ggufkit.convert_model(converted.checkpoint, tmp_path, outtype="q8_0", mmproj=True)
    assert file.path.name.startswith("mmproj-") and file.bits_per_weight < 20
    with mtmd.load(llama, converted.text, file.path) as model:
        found = converted.without_row_breaks(model.pieces(mtmd.MARKER, converted.image))
    assert cosines(converted.expected, found).mean() > 0.99
