"""Reading anyone's ANEMLL folder, and naming what would stop its runners."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ggufkit.coreml import layout
from ggufkit.coreml.description import Description, check_weights, describe, oldest_system, size_of
from ggufkit.coreml.layout import CHUNK_NUMBER, COMPILED, INFER, META, PACKAGE, PREFILL, Meta
from ggufkit.coreml.tools import require_coremltools
from ggufkit.runtime.checks import Check
from ggufkit.runtime.errors import GgufkitError, listing
from ggufkit.runtime.text import read_json_object
from ggufkit.runtime.units import human_size, plural

_CHUNK_INPUTS = ("hidden_states", "position_ids", "causal_mask", "current_pos")


@dataclass(frozen=True)
class Folder:
    """`models` are those that could be read, by name without a suffix. A package hides its compiled form."""

    path: Path
    meta: Meta | None
    meta_problem: str
    paths: list[Path]
    models: dict[str, Description]
    damage: list[str]

    @classmethod
    def read(cls, path: Path) -> Self:
        meta, problem, paths, models, damage = None, "", layout.models_in(path), {}, []
        try:
            meta = Meta.read(path)
        except GgufkitError as error:
            problem = error.message
        if any(each.suffix == PACKAGE for each in paths):
            require_coremltools()
        for each in paths:
            try:
                models[each.stem] = found = describe(each)
                check_weights(found.blobs)
            except GgufkitError as error:
                damage.append(" ".join(filter(None, (error.message, error.hint))))
        return cls(path, meta, problem, paths, models, damage)

    @property
    def used(self) -> list[Description]:
        """In the order that they run."""
        return [
            self.models[stem]
            for stem in (self.meta.models if self.meta else self.models)
            if stem in self.models
        ]

    @property
    def form(self) -> str:
        suffixes = {path.suffix for path in self.paths}
        return "mixed" if len(suffixes) > 1 else "compiled" if suffixes == {COMPILED} else "packages"

    @property
    def oldest_system(self) -> str | None:
        return oldest_system(max(model.ios for model in self.used)) if self.used else None

    def checks(self) -> list[Check]:
        whole = f"{plural(len(self.paths), 'model')} read, with every weight inside its file"
        checks = [self._meta_check(), self._form_check(), Check.of("files", self.damage, whole)]
        if meta := self.meta:
            agreed = (
                f"context {meta.context_length}, batch {meta.batch_size}, {plural(meta.num_chunks, 'chunk')}"
            )
            checks += [
                Check.of("models", list(self._missing(meta)), f"all {len(meta.models)} that {META} asks for"),
                Check.of(
                    "functions", list(self._function_problems(meta)), f"each chunk has {INFER} and {PREFILL}"
                ),
                Check.of(
                    f"{META} against the models", list(dict.fromkeys(self._disagreements(meta))), agreed
                ),
            ]
            if not any(stem in self.models for stem in meta.chunks):
                checks[-2:] = [
                    Check(check.name, "not run", "no chunk could be read") for check in checks[-2:]
                ]
        checks += [self._tokenizer_check(), self._size_check()]
        if system := self.oldest_system:
            checks.append(Check("oldest system", "passed", f"{system}, as the models declare"))
        return checks

    def _meta_check(self) -> Check:
        if not (meta := self.meta):
            return Check(META, "failed", self.meta_problem)
        if meta.context_length % meta.batch_size:
            cause = "The context is no multiple of the batch, so a long prompt passes the cache's end."
            return Check(META, "warning", cause)
        return Check(META, "passed", "has every key that the runners need")

    def _form_check(self) -> Check:
        packages, compiled = (
            [path.name for path in self.paths if path.suffix == end] for end in (PACKAGE, COMPILED)
        )
        if packages and compiled:
            return Check(
                "one form",
                "failed",
                f"Packages ({listing(packages, 2)}) are mixed with compiled models ({listing(compiled, 2)}). "
                "A runner finds chunks by a wildcard, and Swift's loads only compiled ones. "
                "Keep them in two folders.",
            )
        return Check(
            "one form", "passed", "compiled models" if compiled else "packages, which a Mac must compile"
        )

    def _missing(self, meta: Meta) -> Iterator[str]:
        stems = list(dict.fromkeys(path.stem for path in self.paths))
        others = [stem for stem in stems if stem not in meta.models]
        missing = [stem for stem in meta.models if stem not in stems]
        for stem in missing:
            if (archive := self.path / f"{stem}{COMPILED}.zip").is_file():  # as downloads often are
                yield f"{archive.name} must be unzipped."
            elif number := CHUNK_NUMBER.search(stem):
                yield f"{stem} is missing: chunk {int(number[1])} of {meta.num_chunks}."
            else:
                yield f"{stem} is missing."
        if missing and others:
            yield f"The folder has {listing(others)}, which {META} does not name."
        elif strays := [stem for stem in others if stem.startswith(f"{meta.chunk_stem}_chunk_")]:
            yield f"{listing(strays)} would be counted among the {meta.num_chunks} of {META}."

    def _function_problems(self, meta: Meta) -> Iterator[str]:
        for model in (self.models[stem] for stem in meta.chunks if stem in self.models):
            names = sorted(model.functions)
            for name in (INFER, PREFILL):
                if name not in model.functions:
                    yield f"{model.path.name} has no function {name}, only {listing(names)}."
                elif not meta.monolithic:
                    yield from _lacking(model, name, _CHUNK_INPUTS, "output_hidden_states")
                    if not model.functions[name].states:
                        yield f"{name} of {model.path.name} has no state, and so no KV cache."
        if embeddings := self.models.get(meta.embeddings):
            yield from _lacking(embeddings, min(embeddings.functions), ("input_ids",), "hidden_states")
        if head := self.models.get(meta.head):
            yield from _lacking(head, min(head.functions), ("hidden_states",))

    def _disagreements(self, meta: Meta) -> Iterator[str]:
        def differ(model: Description, key: str, found: object) -> Iterator[str]:
            if found and found != (stated := getattr(meta, key)):
                yield f"{META} has {key} {stated or 'none'}, but {model.path.name} has {found}."

        luts = {meta.embeddings: "lut_embeddings", meta.head: "lut_lmhead"}
        for model in self.used:
            for key in ("context_length", "batch_size", "num_chunks"):
                yield from differ(model, key, model.recorded(key) if model.path.stem in meta.chunks else None)
            key = luts.get(model.path.stem, "lut_ffn")
            if getattr(meta, key) not in model.lut_bits and not meta.monolithic:
                unpalettized = "none" if getattr(meta, key) and model.path.suffix == PACKAGE else None
                yield from differ(model, key, max(model.lut_bits, default=unpalettized))
        chunks = {n: self.models[stem] for n, stem in enumerate(meta.chunks, 1) if stem in self.models}
        for number, model in chunks.items():
            for name in model.functions.keys() & {INFER, PREFILL}:
                *_, tokens, context = (0, 0, *model.functions[name].inputs.get("causal_mask", ()))
                yield from differ(model, "context_length", context)
                yield from differ(model, "batch_size", tokens * (name == PREFILL))
            if (recorded := model.recorded("chunk_no")) not in (None, number):
                yield f"{model.path.name} was made as chunk {recorded}."
        states = {
            tuple(sorted(f.states.items())) for model in chunks.values() for f in model.functions.values()
        }
        if len(states) > 1:
            yield "The chunks declare different states, but a runner hands one to them all."
        shapes = (f.inputs.get("hidden_states") for model in self.used for f in model.functions.values())
        if len(sizes := sorted({shape[-1] for shape in shapes if shape})) > 1:
            yield f"The models have different hidden sizes: {listing(list(map(str, sizes)))}."
        embeddings, head = self.models.get(meta.embeddings), self.models.get(meta.head)
        if embeddings and meta.batch_size not in embeddings.token_counts:
            yield from differ(embeddings, "batch_size", max(embeddings.token_counts, default=0))
        if head:
            outputs = head.functions[min(head.functions)].outputs
            yield from differ(
                head, "split_lm_head", sum(name.removeprefix("logits").isdigit() for name in outputs)
            )

    def _tokenizer_check(self) -> Check:
        problems = []
        for name in layout.TOKENIZER_FILES:
            try:
                read_json_object(self.path / name)
            except GgufkitError as error:
                problems.append(error.message if (self.path / name).exists() else f"{name} is missing.")
        return Check.of("tokenizer files", problems, ", ".join(layout.TOKENIZER_FILES))

    def _size_check(self) -> Check:
        if not self.used:
            return Check("sizes", "not run", "no model could be read")
        size, name = max((size_of(model.path), model.path.name) for model in self.used)
        if remark := size_remark(name, size):
            return Check("sizes", "warning", remark)
        return Check("sizes", "passed", f"the largest has {human_size(size)}, within ANEMLL's 1 GB for iOS")


def size_remark(name: str, size: int) -> str | None:
    if size <= layout.IOS_LIMIT:
        return None
    return f"{name} has {size / 1e9:.2f} GB. ANEMLL gives about 1 GB as the limit on iOS, and 2 GB on macOS."


def _lacking(model: Description, name: str, inputs: tuple[str, ...], *outputs: str) -> Iterator[str]:
    function = model.functions[name]
    for kind, wanted, found in (("input", inputs, function.inputs), ("output", outputs, function.outputs)):
        if missing := [each for each in wanted if each not in found]:
            yield f"{name} of {model.path.name} has no {kind} {listing(missing)}."
