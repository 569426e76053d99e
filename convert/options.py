"""What a user may decide about how a checkpoint is converted."""

from dataclasses import dataclass, field

from ggufkit.vocab.options import VocabOptions

TEXT, MMPROJ, MTP = "text", "mmproj", "mtp"  # the parts: every checkpoint has the first


@dataclass(frozen=True)
class Parts:
    """Which parts a job is for. It takes those of `names` that exist, and fails without a `required` one."""

    names: tuple[str, ...] = (TEXT,)
    required: tuple[str, ...] = ()
    declined: tuple[str, ...] = ()  # by the user, who is told what that leaves out
    may_have_images: bool = False  # then a GGUF file's projector is looked for beside it

    @classmethod
    def of(cls, mmproj: bool | None, mtp: bool | None) -> "Parts":
        """As llama.cpp's converter takes them: True for that part alone, and False for all but that."""
        flags = {MMPROJ: mmproj, MTP: mtp}
        if alone := tuple(name for name, flag in flags.items() if flag):
            return cls(alone, alone)
        declined = tuple(name for name, flag in flags.items() if flag is not None)
        return cls((TEXT, *(name for name in flags if name not in declined)), (), declined)


@dataclass(frozen=True)
class ConfigOptions:
    """All are off by default, because each allows a file that may differ from its source."""

    keep_context_length: bool = False  # claim the config's length, though the file is right for less
    ignore_custom_code: bool = False  # convert as the stock class, without what the checkpoint's code adds
    family: str | None = None  # the model_type to convert a checkpoint of an unknown class as


@dataclass(frozen=True)
class ConvertOptions:
    name: str | None = None  # for general.name, in place of the folder's or the repository's
    vocab_only: bool = False
    vocabulary: VocabOptions = field(default_factory=VocabOptions)
    config: ConfigOptions = field(default_factory=ConfigOptions)
    parts: Parts = field(default_factory=Parts)
