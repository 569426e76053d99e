"""A card's prompt format, against transformers and a Markdown parser."""

from dataclasses import replace

import pytest
from markdown_it import MarkdownIt
from transformers import AutoTokenizer

from ggufkit.format.metadata import Metadata, string
from ggufkit.format.reader import read_model
from ggufkit.publish.card.prompt import prompt_format

KEY = "tokenizer.chat_template"
TURNS = "{% for m in messages %}<{{ m.role }}>\n{{ m.content }}{{ eos_token }}\n{% endfor %}"
CHAT = TURNS + "{% if add_generation_prompt %}<assistant>\n{% endif %}"
NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('No.') }}{% endif %}" + CHAT
MARKUP = "{{ '\n\n```\n# a\n````\n~~~\n<img src=x>\n\t[b](c) ' }}" + CHAT
MESSAGES = [{"role": "system", "content": "{system_prompt}"}, {"role": "user", "content": "{prompt}"}]


@pytest.fixture(scope="module")
def section(tiny_gguf):
    model = read_model(tiny_gguf)

    def parsed(template):
        keys = {key: value for key, value in model.metadata.items() if key != KEY}
        keys |= {KEY: string(template)} if template else {}
        return MarkdownIt().parse("\n\n".join(prompt_format(replace(model, metadata=Metadata(keys)))))

    return parsed


@pytest.mark.parametrize("template", [CHAT, NO_SYSTEM, MARKUP], ids=["chat", "no system", "markup"])
def test_it_is_the_prompt_that_transformers_writes(section, tiny_llama, template):
    expected = AutoTokenizer.from_pretrained(tiny_llama).apply_chat_template(
        MESSAGES[template is NO_SYSTEM :], chat_template=template, add_generation_prompt=True, tokenize=False
    )
    *words, block = section(template)
    assert (block.type, block.content, len(words)) == ("fence", f"{expected}\n", 6)
    assert ("no system message" in words[4].content) == (template is NO_SYSTEM)


def test_control_characters_are_spelled_out(section):
    assert section("{{ '\\r```\\x1b[2J' }}" + CHAT)[-1].content.startswith("\\r```\\x1b[2J<system>")


@pytest.mark.parametrize("template", ["{% if", "{{ raise_exception('<b>') }}", "{{ 'x' * 99999 }}" + CHAT])
def test_a_template_that_gives_no_prompt_costs_only_that(section, template):
    assert "no prompt to show" in section(template)[-2].content


def test_a_base_model_has_none(section):
    assert section(None) == []
