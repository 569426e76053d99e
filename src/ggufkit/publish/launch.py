"""The options with which llama.cpp's programs run a model and the files that go with it."""

from dataclasses import dataclass

ANY_REPOSITORY = "USER/REPOSITORY"
_UBATCH, _LONGEST_PAIR = 512, 2048  # the first is llama.cpp's default
# Without the last, build 9222 drafts 16 tokens at every step, however unsure it is.
DRAFTING = "--spec-type draft-mtp --spec-draft-n-max 3"
_APART = "Use the projector or the draft: with both, llama-server (build 9222) crashes on an image."


@dataclass(frozen=True)
class Launch:
    """The paths are quoted for a shell already. `purpose` and `context` are the text model's."""

    model: str
    purpose: str = "decoder"
    context: int = 0
    projector: str | None = None
    draft: str | None = None

    @property
    def files(self) -> str:
        return f"-m {self.model}" + (f" --mmproj {self.projector}" if self.projector else "")

    @property
    def options(self) -> str:
        """What llama-server needs for this kind of model, after a space."""
        if self.purpose == "reranker":  # a query and its document must fit one ubatch
            ubatch = min(self.context, _LONGEST_PAIR)
            return " --reranking" + f" -ub {ubatch}" * (ubatch > _UBATCH)
        return " --embeddings" * (self.purpose == "embedding")

    @property
    def servers(self) -> list[str]:
        """A draft has a line of its own, without the projector."""
        command = f"llama-server {self.files}{self.options}"
        if self.options or not self.draft:
            return [command]
        return [command] * bool(self.projector) + [
            f"llama-server -m {self.model} -md {self.draft} {DRAFTING}"
        ]

    @property
    def remarks(self) -> list[str]:
        return [_APART] if self.projector and self.draft else []
