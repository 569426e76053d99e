"""A projector in the user's own llama-server: a chat with a picture, or with a sound."""

import base64
import io
import wave
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ggufkit.runtime.checks import Finding
from ggufkit.verify.samples import SAMPLING_RATE, sample_picture, sample_sound
from ggufkit.verify.server import Server, serving

_PICTURE_SIZE = 448, 112  # a tower that cuts tiles makes the fewest of a flat picture
_REPLY = {"n_predict": 12, "temperature": 0, "grammar": "root ::= [ -~]+"}  # bytes that are no text are a 500


def takes_media(
    program: str, text: Path, projector: Path, modalities: Collection[str], threads: int
) -> Finding:
    with serving(program, text, threads, "--mmproj", str(projector.absolute())) as server:
        try:
            found = [_ask(server, modality) for modality in modalities]
        except (LookupError, TypeError, AttributeError):
            return "not run", "this build of llama-server answers in a form that ggufkit does not know"
    return "passed", f"with {text.name}, llama-server {'; and it '.join(found)}"


def _ask(server: Server, modality: str) -> str:
    """The prompt is the chat template's, but the reply is not parsed: an untrained model's may not parse."""
    part: dict[str, Any]
    if modality == "vision":
        what, data = "picture", _png()
        part = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
    else:
        what, data = "sound", _wav()
        part = {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}
    message = {"role": "user", "content": [part, {"type": "text", "text": f"What is in this {what}?"}]}
    prompt = server.ask("/apply-template", {"messages": [message]})["prompt"]
    answer = server.ask(
        "/completion", {"prompt": {"prompt_string": prompt, "multimodal_data": [data]}} | _REPLY
    )
    reply = answer["content"].strip()
    return f"read {answer['tokens_evaluated']:,} tokens with a {what} and wrote {reply!r}"


def _png() -> str:
    sample_picture(_PICTURE_SIZE).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def _wav() -> str:
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, SAMPLING_RATE, 0, "NONE", ""))
        sound.writeframes((sample_sound() * 32767).astype("<i2").tobytes())
    return base64.b64encode(file.getvalue()).decode()
