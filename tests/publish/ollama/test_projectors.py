"""A Modelfile names a projector only where Ollama runs it. Each reason to leave one out is shown to hold."""

import base64
import io
from pathlib import Path

import numpy as np
import pytest

import ggufkit
from fixtures import mtmd
from fixtures.projectors import all_cases, picture

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::ggufkit.GgufkitWarning")]

IMAGE = picture(112, 64)


def converted(label, **options):
    file = ggufkit.convert_model(all_cases()[label].save(Path("Tiny")), Path.cwd(), **options)
    return file.path, file.other_files[0].path


def after_image(ollama, modelfile):
    """The log-probabilities of the likeliest tokens."""
    IMAGE.save(png := io.BytesIO(), "PNG")
    request = {"model": ollama.create(modelfile), "prompt": "A [img-0] is", "raw": True, "stream": False}
    request |= {"images": [base64.b64encode(png.getvalue()).decode()], "logprobs": True, "top_logprobs": 5}
    options = {"temperature": 0, "repeat_penalty": 1, "num_predict": 1, "num_thread": 1}
    answer = ollama.api(
        "generate", request | {"options": options, "format": "json"}
    )  # or a lone byte may come
    return [token["logprob"] for token in answer["logprobs"][0]["top_logprobs"]]


def test_ollama_sees_the_image_as_llama_cpp_does(gguf, ollama, llama):
    text, projector = converted("pixtral", outtype="bf16")
    result = ggufkit.make_modelfile(text, ".")
    assert result.projector == projector and f"\nFROM ./{projector.name}\n" in result.text
    with mtmd.load(llama, text, projector) as model:
        logits = model.logits(f"A {mtmd.MARKER}", [IMAGE], model.text.tokenize(" is", False))[-1]
    expected = np.sort(logits - np.logaddexp.reduce(logits))[::-1][:5]
    assert after_image(ollama, result.path.absolute()) == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize(
    ("label", "reason"),
    [
        ("qwen3_5", "lacks the architecture"),
        ("gemma4-small", "lacks the architecture"),
        ("lfm2_vl", "output_norm"),
    ],
)
def test_a_projector_that_would_stop_the_model_is_left_out(gguf, ollama, label, reason):
    text, projector = converted(label)
    warning = gguf("modelfile", text, "-o", ".").err
    assert reason in warning and f"{projector.name} is left out" in warning
    modelfile = Path("Modelfile").absolute()
    assert ollama.generate(ollama.create(modelfile), "Hello", 1)["done"]
    modelfile.write_text(f"FROM {text}\nFROM {projector}\n")
    with pytest.raises(RuntimeError, match="load"):
        after_image(ollama, modelfile)
