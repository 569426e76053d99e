"""Images with the conversations about them, from folders and from records, as prompts for a model."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path

from ggufkit.corpus.chats import ChatTemplate
from ggufkit.corpus.chunks import round_robin
from ggufkit.corpus.image_folders import captioned_images
from ggufkit.corpus.image_records import IMAGE_TAG, MARKER, NotLocalError, marked_sample, record_pictures
from ggufkit.corpus.images import Picture, read_picture
from ggufkit.corpus.replay import Replay
from ggufkit.corpus.samples import Conversation, ImageRecord, Sample, plain_text
from ggufkit.corpus.texts import MAX_READ_AHEAD, Text
from ggufkit.format.model import Model
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.paths import base_name, user_path
from ggufkit.runtime.progress import Reporter
from ggufkit.runtime.units import plural
from ggufkit.vocab.chat.template import TEMPLATE_KEY
from ggufkit.vocab.llama_cpp.tokenizer import Tokenizer

MAX_SAMPLES = 256
_MAX_RECORDS = 4096  # of each text, among which images are looked for
_MAX_HELD_BYTES = 1 << 28  # of images that records hold themselves

# These are model-written. A caption must be a fair reply to each.
_QUESTIONS = (
    "Describe this image.",
    "What do you see here?",
    "Write a caption for this picture.",
    "What is this an image of? Mention any text in it.",
    "Tell me what the picture shows, for someone who cannot see it.",
    "Can you explain what I am looking at?",
    "Give the main subject of the image, and its setting.",
)


@dataclass(frozen=True)
class ImageSample:
    """The conversation has a marker at the place of each picture."""

    pictures: tuple[Picture, ...]
    conversation: Conversation
    dataset: str  # the name of its folder or text, without the folders above it
    record: tuple[int, int] | None = None  # the index of its text, and its own among that text's samples


def read_image_samples(
    folders: Sequence[str | os.PathLike[str]], texts: Sequence[Text], reporter: Reporter
) -> list[ImageSample]:
    """Folders and texts take turns, so that any first few draw on each. Every picture has been checked."""
    paths = [*map(user_path, folders)]
    found = [captioned_images(path, MAX_SAMPLES, reporter) for path in paths]
    left_out: Counter[tuple[str, str]] = Counter()
    sources = [_folder_samples(path, images) for path, images in zip(paths, found, strict=True)]
    sources += [_record_samples(text, index, paths, left_out) for index, text in enumerate(texts)]
    samples, held = [], 0
    for _, sample in islice(round_robin(sources), MAX_SAMPLES):
        samples.append(sample)
        if (held := held + sum(picture.held_bytes for picture in sample.pictures)) > _MAX_HELD_BYTES:
            break
    for (name, reason), count in left_out.items():
        reporter.warn(f"The images of {plural(count, 'record')} of {name} are left out, because {reason}.")
    # A picture that a record describes needs no question of ours.
    described = {picture.digest for sample in samples if sample.record for picture in sample.pictures}
    return [sample for sample in samples if sample.record or sample.pictures[0].digest not in described]


def texts_beside(used: Sequence[ImageSample], texts: Sequence[Text]) -> list[Text]:
    """For a model that takes images: the texts without the records that are `used` with their images.

    Other records give their text alone. A text that has none left is left out.
    """
    taken, rest = {sample.record for sample in used}, []
    for index, text in enumerate(texts):
        numbers = {record[1] for record in taken if record and record[0] == index}
        samples = Replay(_text_alone(text.samples, numbers)) if text.records else text.samples
        if next(iter(samples), None) is not None:
            rest.append(replace(text, samples=samples))
    return rest


def render_sample(
    sample: ImageSample,
    model: Model,
    reporter: Reporter,
    *,
    tokenizer: Tokenizer | None = None,
    parse_special: bool = False,
) -> list[str | Picture]:
    """The prompt as llama-server forms it, but for the BOS that the tokenizer adds.

    `chats.encode_rendered` tokenizes its strings. A `tokenizer` saves making the model's again.
    """
    tokenizer, conversation = tokenizer or Tokenizer(model.metadata), sample.conversation
    template = ChatTemplate(tokenizer, parse_special)
    text = template.escape("\n".join(message["content"] for message in conversation.messages))
    if model.metadata.optional(TEMPLATE_KEY, str):
        try:
            text = template.render_with_images(conversation, MARKER)
        except GgufkitError as error:
            reporter.warn(f"Plain text stands in for {conversation.location}. {error.message}")
    for bos in tokenizer.prefix_ids():
        text = text.removeprefix(tokenizer.tokens[bos])
    first, *others = text.split(MARKER)
    return [part for part in chain([first], *zip(sample.pictures, others, strict=True)) if part]


def _asked(pictures: Sequence[Picture], caption: str, number: int) -> Conversation:
    question = MARKER * len(pictures) + _QUESTIONS[number % len(_QUESTIONS)]
    reply = [{"role": "assistant", "content": caption.replace(MARKER, "")}] if caption else []
    return Conversation(({"role": "user", "content": question}, *reply), pictures[0].name.rstrip(","))


def _folder_samples(folder: Path, images: Iterable[tuple[Path, str]]) -> Iterator[ImageSample]:
    name = base_name(os.path.abspath(folder))  # noqa: PTH100
    for number, (path, caption) in enumerate(images):
        pictures = (read_picture(path, str(path)),)
        yield ImageSample(pictures, _asked(pictures, caption, number), name)


def _record_samples(
    text: Text, index: int, roots: Sequence[Path], left_out: Counter[tuple[str, str]]
) -> Iterator[ImageSample]:
    characters = 0
    for number, record in enumerate(islice(text.records() if text.records else (), _MAX_RECORDS)):
        if not isinstance(record, ImageRecord):
            if (characters := characters + len(plain_text(record))) > MAX_READ_AHEAD:
                return
            continue
        marked, images = marked_sample(record)
        try:
            pictures = tuple(record_pictures(record, images, roots))
        except NotLocalError as reason:
            left_out[text.name, str(reason)] += 1
            continue
        if pictures:
            conversation = _asked(pictures, marked, number) if isinstance(marked, str) else marked
            conversation = replace(conversation, location=record.where.rstrip(","))
            yield ImageSample(pictures, conversation, text.name, (index, number))


def _text_alone(samples: Iterable[Sample], skipped: set[int]) -> Iterator[Sample]:
    for number, sample in enumerate(samples):
        if number in skipped:
            continue
        if isinstance(sample, Conversation):
            messages = sample.messages
            if skipped:  # in other data, the tag is only text
                messages = tuple(m | {"content": IMAGE_TAG.sub("", m["content"])} for m in messages)
            sample = replace(sample, messages=messages, image_part="")
        yield sample
