"""A folder against its source: the tokens, each matrix, and the logits of the saved packages."""

import json
from functools import partial

import numpy as np
import torch
from tokenizers import Tokenizer

from ggufkit.coreml.folder import Folder
from ggufkit.coreml.runner import call_count, run_folder
from ggufkit.coreml.source import open_source
from ggufkit.coreml.tokenizer import differing_probe
from ggufkit.coreml.weights import with_folder_weights
from ggufkit.corpus.shipped import evaluation_text
from ggufkit.engine.cpu import all_threads
from ggufkit.engine.machine import Machine
from ggufkit.engine.runner import Runner
from ggufkit.engine.weights import load
from ggufkit.families import network_of
from ggufkit.format.model import Floats, Model
from ggufkit.pipeline.specs import Compute, Source
from ggufkit.pipeline.verify_job import NO_SOURCE
from ggufkit.runtime.checks import Check, Finding, NotRunError, run_check
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.progress import Progress, Reporter
from ggufkit.runtime.text import read_json_object
from ggufkit.vocab.checks.probes import PROBES

_TOKENS, _ERRORS, _LOGITS = "token parity", "tensor errors", "logits"
_DECODED = 3  # tokens after the prompt
_MOST_DIVERGENCE = 0.005  # float16 alone stays below a tenth of it
_MOST_ERROR = 0.5  # GPTQ moves weights on purpose, and an unrelated matrix has 1.4
_READ_WEIGHTS = 1 << 22


def source_checks(
    folder: Folder, source: Source, compute: Compute, reporter: Reporter
) -> tuple[list[Check], dict[str, float]]:
    """Also gives each matrix's relative error."""
    if source.model is None:
        return [Check(name, "not run", NO_SOURCE) for name in (_TOKENS, _ERRORS, _LOGITS)], {}
    model, texts = open_source(source, reporter.only(lambda event: isinstance(event, Progress)))
    tokenizer = Tokenizer.from_str(texts["tokenizer.json"])
    checks = [run_check(_TOKENS, partial(_compare_tokens, folder, tokenizer))]
    try:
        rounded = with_folder_weights(model, folder)
        errors = _errors(model, rounded, reporter)
    except GgufkitError as error:
        first = Check(_ERRORS, "not run" if isinstance(error, NotRunError) else "failed", error.message)
        return [*checks, first, Check(_LOGITS, "not run", "the weights could not be compared")], {}
    checks.append(Check(_ERRORS, *_judge_errors(errors)))
    compare = partial(_compare_logits, folder, model, rounded, tokenizer, compute.threads, reporter)
    return [*checks, run_check(_LOGITS, compare)], errors


def _compare_tokens(folder: Folder, theirs: Tokenizer) -> Finding:
    document = json.dumps(read_json_object(folder.path / "tokenizer.json"))
    try:
        ours = Tokenizer.from_str(document)
    except Exception as error:  # the library has no class of its own
        raise GgufkitError(f"tokenizer.json is not a tokenizer: {error}") from error
    if (probe := differing_probe(ours, lambda text: theirs.encode(text).ids)) is not None:
        return "failed", f"{probe!r:.60} is read differently"
    return "passed", f"{len(PROBES)} probes equal the source's"


def _errors(source: Model, rounded: Model, reporter: Reporter) -> dict[str, float]:
    matrices = [tensor for tensor in rounded.tensors.values() if len(tensor.shape) == 2]
    advance, errors = reporter.task("Comparing weights", len(matrices)), {}
    for tensor in matrices:
        original = source.tensors.get(tensor.name) or source.tensors["token_embd.weight"]  # a tied head
        sums = torch.zeros(2, dtype=torch.float64)
        for rows in tensor.row_ranges(_READ_WEIGHTS):
            expected = load(original.rows(*rows))
            sums += torch.stack(
                [(load(tensor.rows(*rows)) - expected).square().sum(), expected.square().sum()]
            )
        errors[tensor.name] = float((sums[0] / sums[1].clamp(min=1e-30)).sqrt())
        advance(1)
    return errors


def _judge_errors(errors: dict[str, float]) -> Finding:
    worst = max(errors, key=lambda name: np.nan_to_num(errors[name], nan=np.inf))
    detail = f"median {np.median(list(errors.values())):.1%}, and {errors[worst]:.1%} in {worst}"
    if errors[worst] <= _MOST_ERROR:
        return "passed", detail
    return "failed", f"{detail}: that is not the source's matrix"


def _divergence(expected: Floats, found: Floats) -> float:
    """The largest at any position. A head may be padded."""
    p, q = (torch.from_numpy(logits).double().log_softmax(-1) for logits in (expected, found))
    return max(0.0, float((p.exp() * (p - q[:, : p.shape[1]])).sum(-1).max()))


def _compare_logits(
    folder: Folder, source: Model, rounded: Model, tokenizer: Tokenizer, threads: int, reporter: Reporter
) -> Finding:
    """The prompt ends within a second batch where the context allows, so both writes and padding count."""
    meta = folder.meta
    assert meta, "the folder is sound"
    whole = meta.context_length - meta.context_length % meta.batch_size
    ids = tokenizer.encode(evaluation_text()[: 40 * meta.batch_size + 1000]).ids[
        : min(whole, meta.batch_size + 8)
    ]
    if (prompt := max(1, len(ids) - _DECODED)) > len(ids):
        raise NotRunError("the context is shorter than one batch")
    advance = reporter.task("Executing the packages", call_count(meta, len(ids), prompt))
    with all_threads(threads):
        found = run_folder(folder.path, meta, ids, prompt, advance)
    if not np.isfinite(found).all():
        return "failed", "the logits are NaN or infinite: an activation is beyond float16's range"
    same, original = (
        Runner(network_of(each), Machine(threads)).outputs([ids])[0][prompt - 1 :]
        for each in (rounded, source)
    )
    divergence = _divergence(same, found)
    detail = (
        f"after a prefill of {prompt} tokens and {len(found)} decode steps, the largest KL divergence is "
        f"{divergence:.2g} from the source with the folder's weights,\n"
        f"and {_divergence(original, found):.2g} from the source with its own"
    )
    return "passed" if divergence <= _MOST_DIVERGENCE else "failed", detail
