"""Calibrating a draft, whose input is the text model's hidden states."""

from dataclasses import replace

from ggufkit.engine.spans import draft_chunk
from ggufkit.families import known_family
from ggufkit.families.layers.prediction import COUNT_KEY
from ggufkit.format.model import Model
from ggufkit.imatrix.prediction import prediction_prefixes
from ggufkit.pipeline.calibration import CalibrationData
from ggufkit.pipeline.upstream import Upstream


def with_draft(data: CalibrationData, draft: Model | None) -> CalibrationData:
    """Its imatrix then has the entries of the draft, or of a prediction layer that the text model holds."""
    draft = draft or held_draft(data.network.model)
    family = draft and draft.purpose == "draft" and known_family(draft)
    return replace(data, draft=family.network(draft)) if draft and family else data


def held_draft(model: Model) -> Model | None:
    """llama.cpp's converter leaves the layer in the model. llama.cpp runs it only if there is just one."""
    if model.hparam(COUNT_KEY) != 1:
        return None
    layer = prediction_prefixes(model.tensors)
    tensors = {n: t for n, t in model.tensors.items() if n.startswith(layer) or not n.startswith("blk.")}
    return replace(model, tensors=tensors)


def draft_data(text: CalibrationData) -> CalibrationData:
    """For the passes that take the draft as a model of its own. The text model is run once before them."""
    assert text.draft
    before_norm = replace(text, network=text.network.without_final_norm)
    upstream = Upstream(before_norm, "Running the text model for its draft")
    chunks: list[list[int]] = [draft_chunk(ids, upstream.reader(n)) for n, ids in enumerate(text.chunks)]
    description = f"the draft, with {text.description},"
    return replace(
        text, network=text.draft, chunks=chunks, description=description, upstream=upstream, draft=None
    )
