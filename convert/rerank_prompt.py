"""What a language model's files say of it as a reranker. Its config and weights are a chat model's."""

import re
from contextlib import suppress
from dataclasses import dataclass

from ggufkit.convert.general import card_of
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.paths import base_name
from ggufkit.runtime.progress import Reporter
from ggufkit.runtime.text import read_text
from ggufkit.sources.checkpoint import Checkpoint
from ggufkit.sources.config import Config
from ggufkit.sources.location import Repository
from ggufkit.sources.reranker import default_prompt
from ggufkit.vocab.chat.template import TEMPLATE_KEY, render_template
from ggufkit.vocab.export.chat import template_metadata
from ggufkit.vocab.llama_cpp.pairs import DOCUMENT, QUERY, RERANK_TEMPLATE_KEY
from ggufkit.vocab.options import TOKENIZER_FILES
from ggufkit.vocab.readers.config import TokenizerConfig

# From Qwen3-Reranker's model card. The models were trained on exactly this text.
_QUESTION = "Judge whether the Document meets the requirements based on the Query and the Instruct provided."
QWEN3_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
QWEN3_PROMPT = (
    f'<|im_start|>system\n{_QUESTION} Note that the answer can only be "yes" or "no".<|im_end|>\n'
    f"<|im_start|>user\n<Instruct>: {{instruction}}\n<Query>: {QUERY}\n<Document>: {DOCUMENT}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
_NAME = re.compile(r"qwen3[-_. ]?(\d[\d.]*b[-_ ])?reranker", re.I)
_TITLE = re.compile(r"^# +(.*)", re.M)
_MODULE_SETTINGS = "sentence_bert_config.json"


@dataclass(frozen=True)
class Evidence:
    template: str | None  # its own, with places for a query and a document
    of_qwen3_reranker: str | None  # why it is that model, or one tuned from it
    ranks: bool  # by its card, which does not say how
    is_cross_encoder: bool  # sentence-transformers saved it


def gather_evidence(checkpoint: Checkpoint, settings: Config) -> Evidence:
    template, quiet = _pair_template(checkpoint, settings), Reporter()
    repositories = dict.fromkeys((checkpoint.repository, checkpoint.base))
    tasks = [card_of(repository, quiet).get("pipeline_tag") for repository in repositories]
    reasons = [
        _reason(repository, task == "text-ranking")
        for repository, task in zip(repositories, tasks, strict=True)
    ]
    if template and _QUESTION in template:
        reasons.insert(0, "its chat template has Qwen3-Reranker's prompt")
    if _NAME.search(base_name(str(checkpoint.config.fields.get("_name_or_path", "")))):
        reasons.append("its config names Qwen3-Reranker")
    is_cross_encoder = "sentence_transformers" in checkpoint.config or bool(settings.fields)
    return Evidence(template, next(filter(None, reasons), None), "text-ranking" in tasks, is_cross_encoder)


def _reason(repository: Repository, ranks: bool) -> str | None:
    """A chat model's card may well mention Qwen3-Reranker, so that alone says nothing."""
    text = ""
    with suppress(GgufkitError):  # there is no card, or it gets its warning later
        text = read_text(repository.folder / "README.md", Reporter())
    if _NAME.search(base_name(repository.name)):
        return "it is named Qwen3-Reranker"
    if (title := _TITLE.search(text)) and _NAME.match(title[1].rpartition("/")[2]):
        return "its card is titled Qwen3-Reranker"
    # Other rerankers have prompts of their own, which their cards show as code.
    if ranks and (
        _QUESTION in text or "```" not in text or re.search(r"base_model:[-\s]*Qwen/Qwen3-Reranker", text)
    ):
        return "its card says text-ranking"
    return None


def _pair_template(checkpoint: Checkpoint, settings: Config) -> str | None:
    """sentence-transformers gives a chat template the texts as messages with the roles query and document."""
    with checkpoint.tokenizer_folder(TOKENIZER_FILES) as folder:
        config = TokenizerConfig(folder)
        templates = template_metadata(config, Reporter())
    if QUERY in (ready := templates.scalar(RERANK_TEMPLATE_KEY, str, "")) and DOCUMENT in ready:
        return ready
    template = templates.scalar(TEMPLATE_KEY, str, "")
    if not (settings.fields or re.search(r"""["']document["']""", template)):
        return None
    messages = [{"role": "system", "content": prompt} for prompt in [default_prompt(settings)] if prompt]
    messages += [{"role": "query", "content": QUERY}, {"role": "document", "content": DOCUMENT}]
    variables = {f"{name}_token": config.token_text(name) for name in ("bos", "eos", "pad")}
    options = {}
    if (path := checkpoint.folder_with(_MODULE_SETTINGS) / _MODULE_SETTINGS).is_file():
        options = dict(Config.read(path).section("processing_kwargs").section("chat_template").fields)
    with suppress(GgufkitError):  # a template for chats may refuse those roles
        text = render_template(
            template, variables | {"add_generation_prompt": False} | options | {"messages": messages}
        )
        if QUERY in text and DOCUMENT in text:
            return text
    return None
