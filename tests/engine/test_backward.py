"""What the backward pass leaves out."""

import numpy as np

from ggufkit.engine.machine import Machine
from ggufkit.engine.network import Stage
from ggufkit.families import network_of
from ggufkit.format.reader import read_model
from ggufkit.quantize.sensitivity import Measurements, measure_sensitivities
from ggufkit.runtime.progress import Reporter
from ggufkit.storage.store import Store


def test_skipping_the_last_product_of_a_step_changes_no_statistic(tiny_gguf, monkeypatch):
    network = network_of(read_model(tiny_gguf))

    def measure():
        arguments = network, [list(range(40))], Machine(1), Store(), Reporter()
        return measure_sensitivities(*arguments, hessians=True, for_allocation=False)

    skipped = [stage.residual_matrix.name for stage in network.layer_stages[:2]]
    assert skipped == ["blk.0.attn_output.weight", "blk.0.ffn_down.weight"]
    found = measure()
    monkeypatch.setattr(Stage, "residual_matrix", None)
    expected = measure()
    assert set(found) == set(expected) and all(np.array_equal(found[key], expected[key]) for key in expected)


def test_the_first_token_counts_only_through_the_tokens_that_attend_to_it(tiny_gguf):
    arguments = network_of(read_model(tiny_gguf)), [list(range(40))], Machine(1), Store(), Reporter()
    found = Measurements(measure_sensitivities(*arguments, hessians=False, for_allocation=False))
    assert found.sensitivities["blk.1.ffn_down.weight"].first_token == 0  # of the last layer
    assert found.sensitivities["blk.1.attn_v.weight"].first_token > 0
