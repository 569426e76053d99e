"""A card's prompt format, as the model's own chat template writes it."""

from ggufkit.format.model import Model
from ggufkit.publish.card.markdown import fenced_block
from ggufkit.publish.ollama.template.conversation import Conversation, Message
from ggufkit.publish.ollama.template.jinja import ChatTemplate
from ggufkit.runtime.errors import GgufkitError
from ggufkit.vocab.chat.template import TEMPLATE_KEY

_SYSTEM, _USER = Message("system", "{system_prompt}"), Message("user", "{prompt}")
_LONGEST = 10_000  # characters


def prompt_format(model: Model) -> list[str]:
    """The section's blocks. A model that does not chat has none."""
    if model.purpose != "decoder" or TEMPLATE_KEY not in model.metadata:
        return []
    heading = "## Prompt format"
    try:
        template = ChatTemplate(model.metadata)
        takes_system = not (template.refuses_system or template.drops_system)
        text = template.prompt(Conversation((_SYSTEM, _USER) if takes_system else (_USER,)), whole=True)
    except GgufkitError:
        text = None
    if not text or len(text) > _LONGEST:
        return [
            heading,
            f"The chat template, in the files' key `{TEMPLATE_KEY}`, gives no prompt to show here.",
        ]
    sentences = ["The files hold the chat template, and llama.cpp applies it for you. It writes this prompt."]
    if not takes_system:
        sentences.append("It takes no system message.")
    if template.date_formats:
        sentences.append("Any date in it is the day of the chat.")
    return [heading, " ".join(sentences), fenced_block(text)]
