"""T5's encoder alone: the text encoder of a diffusion model, or an embedding model."""

from ggufkit.engine.graph import Graph, Ops, Stack, Tensor, step
from ggufkit.families import t5
from ggufkit.families.layers.decoder import pooled
from ggufkit.families.spec import Description, Family
from ggufkit.families.table import Head
from ggufkit.format.metadata import boolean
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.config import Config


def describe(config: Config, reporter: Reporter) -> Description:
    return Description(t5.describe_stack(config)) | {"attention.causal": boolean(False)}


@step()
def final_norm(m: Ops, x: Tensor) -> Tensor:
    return m.rms_norm("enc.output_norm", x)


STACK = Stack(t5.ENCODER.embed, t5.ENCODER.layer, final_norm, t5.ENCODER.prefix)


def encoder_of(whole: Family, class_name: str) -> Family:
    weights = {name: weight for name, weight in whole.weights.items() if not name.startswith("dec.")}
    return whole.variant(
        title="T5, mT5 and UMT5 encoders",
        limits="No Dense modules. See [T5](#t5)",
        tested_on="The encoder of google/flan-t5-small",
        architecture="t5encoder",
        classes=(class_name,),
        weights=weights | {"output.weight": Head(None, "hidden_size vocab_size", optional=True)},
        describe=describe,
        graph=Graph((STACK,), pooled),
        only_embeds=True,
        left_out={r"^(decoder|lm_head)\.": "the decoder"},
    )


T5_ENCODER = encoder_of(t5.T5, "T5EncoderModel")
MT5_ENCODER = encoder_of(t5.MT5, "MT5EncoderModel")
