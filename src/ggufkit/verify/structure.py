"""Checks that need only a file's header."""

from collections.abc import Sequence

from ggufkit.families import known_family
from ggufkit.format.header import Header
from ggufkit.format.model import PURPOSE_NAMES, Model
from ggufkit.format.rules import container_problems, model_problems
from ggufkit.runtime.checks import Check, Finding, run_check
from ggufkit.runtime.units import plural

LOADER_RULES = "loader's rules"
NO_TENSORS = "the file has no tensors"
_EPSILONS = ("attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon")


def loader_check(headers: Sequence[Header], model: Model) -> Check:
    problems = [problem for header in headers for problem in container_problems(header)]
    problems += model_problems(model.metadata, model.tensors.values())
    keys, tensors = plural(len(model.metadata), "key"), plural(len(model.tensors), "tensor")
    evidence = f"GGUF version {headers[0].version}, {keys}, {tensors}"
    return Check.of(LOADER_RULES, problems, evidence)


def family_check(model: Model) -> Check:
    return run_check("family's keys and tensors", lambda: _is_complete(model))


def _is_complete(model: Model) -> Finding:
    if not model.tensors:
        return "not run", NO_TENSORS
    if not (family := known_family(model)):
        return "not run", f"ggufkit has no table for the architecture {model.architecture}"
    problems = family.tensor_problems(model)
    if not any(f"{model.architecture}.{key}" in model.metadata for key in _EPSILONS):
        problems.append(f"the norms' epsilon is missing ({model.architecture}.{' or '.join(_EPSILONS)})")
    if problems:
        return "failed", "\n".join(problems)
    kind = "" if model.purpose == "decoder" else f", {PURPOSE_NAMES[model.purpose]}"
    return "passed", f"complete for {model.architecture}{kind}"
