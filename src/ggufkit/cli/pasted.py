"""The flags of llama.cpp's programs that our commands do not declare, and what becomes of each.

They are handled first. Left to the parser, `-ofreq 10` would be `-o freq`, and `-fa` would be `-f a`.
"""

import glob
import os
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from typer.core import TyperArgument, TyperCommand, TyperOption

from ggufkit.cli.terminal import show_message
from ggufkit.runtime.errors import UsageError, listing

_SWITCH_WORDS = ("on", "off", "auto", "true", "false", "enabled", "disabled", "0", "1", "-1")
_LISTS = ("--target-size", "--target-bpw", "--vram")
_LIST_ITEM = re.compile(r"([\d.]+([KMGT]I?)?B?|I?Q\d\w*|B?F\d\d|MXFP4_MOE)(,.*)?", re.I)


@dataclass(frozen=True)
class Flag:
    """`detail` is the option that an honoured flag becomes, or else the reason."""

    names: str
    value: Literal["none", "one", "switch word"]
    action: Literal["honoured", "ignored", "refused"]
    detail: str
    prevails: bool = False  # over the option that it becomes, wherever in the line that stands

    def takes(self, word: str) -> bool:
        return self.value == "one" or (self.value == "switch word" and word.lower() in _SWITCH_WORDS)


_PLACEMENT = "--device and --max-memory decide what runs where"
_OWN_PASS = "it tunes llama.cpp's runtime, which is not used here"
_IMPLIED = "the command already says so"
_NO_LOG = "there is no log to configure"
_FROM_FILE = "the model runs as its file describes it"

# fmt: off
FLAGS: dict[str, tuple[Flag, ...]] = {
    "convert": (
        Flag("--outfile", "one", "honoured", "--output"),
        Flag("--remote", "none", "ignored", "a Hub id is recognised without it, and is downloaded"),
        Flag("--use-temp-file --no-lazy", "none", "ignored", "tensors always stream"),
        Flag("--verbose", "none", "ignored", _NO_LOG),
        Flag("--sentence-transformers-dense-modules --fuse-gate-up-exps "
             "--disable-mistral-community-chat-template", "none", "ignored",
             "it applies to no supported family"),
        Flag("--no-nextn", "none", "honoured", "--no-mtp"),
        Flag("--base-model-id", "one", "honoured", "--base", prevails=True),
        Flag("--trust-remote-code", "none", "ignored", "a checkpoint's own code is never run"),
        Flag("--bigendian", "none", "refused",
             "only little-endian files are written; use gguf-convert-endian afterwards"),
        Flag("--metadata", "one", "refused",
             "set keys with --model-name, or with `gguf edit --set`"),
        Flag("--mistral-format", "none", "refused", "only checkpoints in Hugging Face's format are read"),
    ),
    "imatrix": (
        Flag("--output-file", "one", "honoured", "--output"),
        Flag("-bf --binary-file", "one", "honoured", "--file"),
        Flag("-dev", "one", "honoured", "--device"),
        Flag("--chunk", "one", "honoured", "--from-chunk"),
        Flag("-hf -hfr --hf-repo", "one", "honoured", "--model"),
        Flag("-ngl --gpu-layers --n-gpu-layers -sm --split-mode -ts --tensor-split -mg "
             "--main-gpu -ot --override-tensor -ncmoe --n-cpu-moe -fit --fit -fitt --fit-target -fitc "
             "--fit-ctx", "one", "ignored", _PLACEMENT),
        Flag("-cmoe --cpu-moe -kvo --kv-offload -nkvo --no-kv-offload --op-offload --no-op-offload "
             "--no-host", "none", "ignored", _PLACEMENT),
        Flag("-b --batch-size -ub --ubatch-size -tb --threads-batch -np --parallel -ctk --cache-type-k "
             "-ctv --cache-type-v -dt --defrag-thold --numa --prio --prio-batch --poll --poll-batch -C "
             "--cpu-mask -Cr --cpu-range -Cb --cpu-mask-batch -Crb --cpu-range-batch --cpu-strict "
             "--cpu-strict-batch --keep", "one", "ignored", _OWN_PASS),
        Flag("--mlock --mmap --no-mmap -dio --direct-io -ndio --no-direct-io --repack -nr --no-repack "
             "--swa-full --perf --no-perf --warmup --no-warmup --context-shift --no-context-shift "
             "--check-tensors --no-escape", "none", "ignored", _OWN_PASS),
        Flag("-fa --flash-attn", "switch word", "ignored", _OWN_PASS),
        Flag("-s --seed -n --predict --n-predict --temp --temperature --top-k --top-p --min-p "
             "--repeat-penalty", "one", "ignored", "nothing is sampled"),
        Flag("--ppl --no-ppl", "none", "ignored", "perplexity is not computed"),
        Flag("-ofreq --output-frequency --save-frequency", "one", "ignored",
             "all chunks pass through each layer together, so the imatrix is written once, at the end"),
        Flag("-v --verbose --log-verbose --log-disable --log-prefix --no-log-prefix --log-timestamps "
             "--no-log-timestamps", "none", "ignored", _NO_LOG),
        Flag("-lv --verbosity --log-verbosity --log-file", "one", "ignored", _NO_LOG),
        Flag("--log-colors", "switch word", "ignored", _NO_LOG),
        Flag("--show-statistics", "none", "refused", "`gguf inspect FILE --tensors` describes an imatrix"),
        Flag("-p --prompt", "one", "refused", "put the text in a file and pass it with -f"),
        Flag("-e --escape", "none", "refused", "text is used as it is"),
        Flag("--rope-scaling --rope-scale --rope-freq-base --rope-freq-scale --yarn-orig-ctx "
             "--yarn-ext-factor --yarn-attn-factor --yarn-beta-slow --yarn-beta-fast --override-kv --lora "
             "--lora-scaled --control-vector --control-vector-scaled --control-vector-layer-range",
             "one", "refused", _FROM_FILE),
        Flag("-mu --model-url -dr --docker-repo -hff --hf-file", "one", "refused",
             "name a file on the Hub as owner/repo:TYPE, or download it first"),
        Flag("-hft --hf-token", "one", "refused", "set HF_TOKEN, or log in with `hf auth login`"),
        Flag("-hfv -hfrv --hf-repo-v -hffv --hf-file-v --spec-draft-type-k -ctkd --cache-type-k-draft "
             "--spec-draft-type-v -ctvd --cache-type-v-draft", "one", "ignored", "no second model is run"),
        Flag("--usage", "none", "honoured", "--help"),
        Flag("--version --license -cl --cache-list --completion-bash --list-devices", "none", "refused",
             "it describes llama.cpp; see `gguf --help`"),
        Flag("--offline", "none", "refused", "set HF_HUB_OFFLINE=1"),
    ),
    "quantize": (
        Flag("--no-nextn", "none", "honoured", "--no-mtp"),
        Flag("--max-buffer-size", "one", "ignored",
             "tensors stream in pieces of a few megabytes, and --max-memory bounds the whole run"),
        Flag("--prune-layers", "one", "refused",
             "layers cannot be removed; prune the checkpoint, or use llama-quantize"),
    ),
    "split": (
        Flag("--split", "none", "ignored", _IMPLIED),
        Flag("--version", "none", "refused", "it describes llama.cpp; see `gguf --version`"),
    ),
    "merge": (
        Flag("--merge", "none", "ignored", _IMPLIED),
    ),
    "inspect": (
        Flag("--verbose", "none", "ignored", _NO_LOG),
        Flag("--markdown", "none", "refused", "the output is text or --json"),
    ),
}
# fmt: on


def _continues(value: str, word: str) -> bool:
    """The shell cuts `1G, 2G` in two."""
    return value.endswith(",") and bool(_LIST_ITEM.fullmatch(word))


class PastedCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words = args if ctx.resilient_parsing else list(self._translate(ctx, deque(args)))
        return super().parse_args(ctx, words)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """The arguments as the manual writes them, without the brackets that Typer would add."""
        arguments = [str(param.metavar) for param in self.params if isinstance(param, TyperArgument)]
        return [*arguments, "[OPTIONS]"]

    def _expanded(self, word: str, position: int) -> list[str]:
        """Windows' shells leave wildcards to the program. Only inputs are expanded, never an output."""
        takes_several = self.name in ("eval", "inspect")
        is_input = takes_several or position == 1
        if not is_input or not re.search(r"[*?]", word) or os.path.lexists(word):
            return [word]
        matches = sorted(glob.glob(word.replace("[", "[[]")))  # noqa: PTH207 (the pattern may be absolute)
        if len(matches) > 1 and not takes_several:
            raise UsageError(f"{word} matches several files: {listing(matches)}.", "Name one.")
        return [f"./{path}" if path.startswith("-") else path for path in matches] or [word]

    def _translate(self, ctx: Any, words: deque[str]) -> Iterator[str]:
        flags = {name: flag for flag in FLAGS.get(self.name or "", ()) for name in flag.names.split()}
        takes_value = {
            name: not option.is_flag
            for option in self.get_params(ctx)
            if isinstance(option, TyperOption)
            for name in (*option.opts, *option.secondary_opts)
        }
        ignored: dict[str, list[str]] = {}
        positionals, last = 0, list[str]()
        while words and words[0] != "--":
            word = words.popleft()
            name, equals, value = word.partition("=")
            if name.startswith("--"):
                name = name.replace("_", "-")  # llama.cpp takes either
            flag = flags.get(name)
            if flag and flag.action == "refused":
                raise UsageError(f"{name} is not supported: {flag.detail}.")
            if flag and flag.action == "ignored":
                ignored.setdefault(flag.detail, []).append(name)
                if words and not equals and flag.takes(words[0]):
                    words.popleft()
            elif (name := flag.detail if flag else name) in takes_value:
                option = [name + equals + value]
                if words and takes_value[name] and not equals:
                    option.append(words.popleft())
                while name in _LISTS and words and _continues(option[-1], words[0]):
                    option[-1] += " " + words.popleft()
                if flag and flag.prevails:
                    last += option
                else:
                    yield from option
            elif re.fullmatch(r"-[A-Za-z][A-Za-z-]+", word):
                raise UsageError(f"No such option: {word}.", f"`gguf {self.name} --help` lists them.")
            else:
                positionals += 1
                yield from self._expanded(word, positionals)
        yield from (*last, *words)
        for reason, names in ignored.items():
            show_message("note", f"Ignoring {', '.join(names)}: {reason}.")
