"""Public texts as a model reads them, in the work folder. Run this for a table of their sources."""

import hashlib
import json

from benchmarks.sources import PROMPTS, SCORED, SETS, TUNING
from benchmarks.workspace import Workspace, arguments, digest, heading, row, write_json
from ggufkit.corpus.shipped import calibration_text
from ggufkit.format.reader import read_model
from ggufkit.vocab.chat.template import chat_templates, render_chat

SIZE = 100_000  # bytes of each source, which is about 30 chunks or more


def _json(value):
    return json.dumps(value, ensure_ascii=False)


def samples(space, name):
    """Excerpts or conversations from all over a source.

    They are in the order of their hashes, which a new release of the package changes little.
    """
    folder = space.options.work_dir / "texts"
    if not (path := folder / f"{name}.json").exists():
        source = (SCORED | TUNING | {"prompts": PROMPTS})[name]
        cut = {_json(sample) for sample in source.cut(source.package.files(folder, source.patterns))}
        chosen, size = [], 0
        for sample in sorted(cut, key=lambda sample: hashlib.sha256(sample.encode()).digest()):
            if (size := size + len(sample.encode())) <= SIZE:
                chosen.append(sample)
        write_json(path, [*map(json.loads, chosen)])
    return json.loads(path.read_bytes())


def _tools_as_text(chat):
    """For a template that knows no tools: they go into the messages, as its users have to put them."""
    messages = []
    for message in chat["messages"]:
        role, content = message["role"], message["content"]
        for call in message.get("tool_calls", []):
            content += f"<tool_call>{_json(call['function'])}</tool_call>"
        if role == "tool":
            role, content = "user", f"<tool_response>{content}</tool_response>"
        messages.append({"role": role, "content": content})
    if tools := chat.get("tools"):
        system = messages.pop(0)["content"] + "\n" if messages[0]["role"] == "system" else ""
        listed = _json([tool["function"] for tool in tools])
        messages.insert(0, {"role": "system", "content": f"{system}<tools>{listed}</tools>"})
    return messages


def rendered(metadata, chat, add_generation_prompt=False):
    """A conversation in the model's chat template, or as a transcript if it has none."""
    if not (templates := chat_templates(metadata)):
        lines = [f"{message['role'].capitalize()}: {message['content']}" for message in _tools_as_text(chat)]
        return "\n".join(lines) + ("\nAssistant:" if add_generation_prompt else "\n\n")
    if chat.get("tools") and any("tool_calls" in template for template in templates.values()):
        return render_chat(metadata, chat["messages"], add_generation_prompt, chat["tools"])
    return render_chat(metadata, _tools_as_text(chat), add_generation_prompt)


def write_text(space, name):
    """The text as this model reads it."""
    metadata, path = read_model(space.f16).metadata, space.folder / "texts" / f"{name}.txt"
    parts = [f"{s}\n\n" if isinstance(s, str) else rendered(metadata, s) for s in samples(space, name)]
    path.parent.mkdir(exist_ok=True)
    path.write_bytes("".join(parts).encode())
    return path


def _phrases(text, length=12):
    words = text.lower().split()
    return {" ".join(words[start : start + length]) for start in range(len(words) - length + 1)}


if __name__ == "__main__":
    workspace = Workspace(arguments(__doc__).parse_args())
    seen = _phrases(calibration_text()) | _phrases(workspace.text.read_text("utf-8", "replace"))
    heading(
        "Set", "Text", "Source", "Package", "Package's licence", "Digest", "12-word phrases in calibration"
    )
    for label, sources in SETS.items():
        for text, each in sources.items():
            written = write_text(workspace, text)
            shared = len(seen & _phrases(written.read_text("utf-8")))
            row(label, text, each.credit, each.package, each.licence, digest(written), shared)
