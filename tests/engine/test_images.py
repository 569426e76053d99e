"""Images on a GPU: the tower, and then the text model on its output."""

import numpy as np
import pytest

import ggufkit
from fixtures.comparison import IDS
from fixtures.projectors import all_cases, picture
from ggufkit.engine.machine import Machine
from ggufkit.engine.runner import Runner
from ggufkit.engine.selection import open_device
from ggufkit.engine.spans import Span, SpannedChunk
from ggufkit.families import network_of
from ggufkit.families.projectors import vision_tower
from ggufkit.families.projectors.pixels import tile_chunk
from ggufkit.format.reader import read_model
from ggufkit.runtime.progress import Reporter

CASES = all_cases()


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_gpu_gives_the_logits_of_the_cpu_after_an_image(name, insert_gpu, tmp_path):
    file = ggufkit.convert_model(CASES[name].save(tmp_path / "checkpoint"), tmp_path, outtype="f32")
    text, tower = (network_of(read_model(made.path)) for made in (file, file.other_files[0]))
    image = picture(*CASES[name].size)
    tile = vision_tower(tower.model).tiles(tower.hparams, image.size)[0]

    def logits(machine):
        [rows] = Runner(tower, machine).outputs([tile_chunk(tile, tower.hparams, lambda: image, "")])
        chunk = SpannedChunk([0] * len(rows) + IDS, [Span(0, (1, len(rows)), "", lambda: rows)])
        return Runner(text, machine).outputs([chunk])[0]

    expected = logits(Machine(1))
    insert_gpu()
    found = logits(Machine(1, open_device("cuda", Reporter())))
    np.testing.assert_allclose(found, expected, atol=1e-3 * expected.std())
