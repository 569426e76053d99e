"""Options that several commands share."""

from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from ggufkit.runtime.errors import UsageError
from ggufkit.runtime.units import parse_tokens

MODEL_HELP = (
    "A checkpoint or LoRA adapter (a folder or a Hub id), or a GGUF file (a path or owner/repo:TYPE)."
)

Repeated = list[str] | None


def option(spelling: str, help: str, **settings: Any) -> Any:
    """`spelling` reads as in --help: "-t --threads N". Without a name, the option takes its parameter's."""
    names = spelling.split()
    metavar = None if names[-1].startswith("-") else names.pop()
    return Option(*names, metavar=metavar, help=help, **settings)


def token_count(given: str | int) -> int:
    try:
        return parse_tokens(given)
    except UsageError as error:
        raise BadParameter(error.message) from None


Model = Annotated[str, Argument(metavar="MODEL", help=MODEL_HELP)]
File = Annotated[str, Argument(metavar="FILE", help="A GGUF file, or the first shard of a set.")]
OutputPath = Annotated[
    str | None, option("-o --output OUT", "A file, or a folder. [default: named after the model]")
]
Threads = Annotated[int | None, option("-t --threads N", "[default: all cores]")]
Revision = Annotated[str | None, option("--revision REV", "The Hub branch, tag or commit.")]
Stream = Annotated[bool, option("--stream", "Read the weights from the Hub as needed, and keep no copy.")]
Base = Annotated[str | None, option("--base MODEL", "The base of a LoRA adapter. [default: from its config]")]
DryRun = Annotated[bool, option("--dry-run", "Show what would be written, and write nothing.")]
Force = Annotated[bool, option("--force", "Replace the output if it exists.")]
Quiet = Annotated[bool, option("-q --quiet", "No progress or notes; warnings and errors only.")]
Json = Annotated[bool, option("--json", "Print the result as JSON.")]

SplitMaxSize = Annotated[
    str | None, option("--split-max-size SIZE", "Write shards of at most 500M, 48G or 4GiB.")
]
SplitMaxTensors = Annotated[int | None, option("--split-max-tensors N", "Write shards of at most N tensors.")]
NoTensorFirstSplit = Annotated[
    bool, option("--no-tensor-first-split", "Put only the metadata in the first shard.")
]

TextFiles = Annotated[
    Repeated,
    option(
        "-f --file TEXT",
        "Text or a dataset: a file, a folder, or a Hub id as owner/name[:CONFIG][:SPLIT]; repeatable. "
        "[default: the shipped text]",
    ),
]
Chunks = Annotated[
    int | None,
    option(
        "--chunks N",
        "Chunks to use; -1 for all. [default: all of -f, 32 of the shipped text, or 256 at best effort]",
    ),
]
Images = Annotated[
    Repeated,
    option("--images DIR", "Calibrate on these images too, for a model with a vision tower; repeatable."),
]
ChunkSize = Annotated[int, option("-c --ctx-size N", "Tokens in a chunk of the text.", parser=token_count)]
Columns = Annotated[
    str | None,
    option(
        "--columns FIELD=COLUMN,...",
        "The records' columns, such as prompt=query,completion=reply. [default: by their names]",
    ),
]
ParseSpecial = Annotated[bool, option("--parse-special", "Read special tokens in the text as such.")]
Encoding = Annotated[str | None, option("--encoding NAME", "The text's encoding. [default: detected]")]
AllowOtherImatrix = Annotated[
    bool, option("--allow-other-imatrix", "Accept an imatrix of another model of the same shape.")
]

VocabType = Annotated[
    str | None, option("--vocab-type KIND", "spm, bpe, unigram or wordpiece. [default: detected]")
]
Pre = Annotated[
    str | None, option("--pre NAME", "llama.cpp's name for the pre-tokenizer. [default: detected]")
]
AllowMismatch = Annotated[
    bool,
    option("--allow-tokenizer-mismatch", "Go on although llama.cpp will read other tokens than the source."),
]

ModelName = Annotated[
    str | None,
    option("--model-name NAME", "The name to record, and to call files by. [default: the folder's]"),
]
KeepContextLength = Annotated[
    bool,
    option("--keep-context-length", "Claim the config's context length, even if the file is right for less."),
]
Family = Annotated[
    str | None,
    option("--family NAME", "Take a checkpoint of an unknown class for this family, such as llama."),
]
IgnoreCustomCode = Annotated[
    bool, option("--ignore-custom-code", "Take a checkpoint with its own model code for the stock model.")
]

CacheType = Annotated[str, option("--cache-type TYPE", "Of llama.cpp's KV cache, such as q8_0.")]
FlashAttention = Annotated[bool, Option(help="Whether llama.cpp uses flash attention.")]
Slots = Annotated[int, option("--slots N", "Sequences that share the context. llama-server has 4.")]

MaxMemory = Annotated[
    str | None, option("--max-memory SIZE", "Stay within 2G, 24GiB and so on. [default: what is free]")
]
Device = Annotated[str, option("--device NAME", "Where the model runs: auto, cpu, cuda, cuda:N or mps.")]
WorkDir = Annotated[
    str | None, option("--work-dir DIR", "The folder for working data. [default: beside the output, if any]")
]


def one_output(positional: str | None, named: str | None) -> str | None:
    if positional and named:
        raise UsageError(f"Two outputs were given: {positional} and {named}.")
    return positional or named
