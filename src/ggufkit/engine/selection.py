"""Opening the device that the user names. A GPU must first match the CPU on the engine's operations."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional

from ggufkit.engine.attention import attention, attention_mask
from ggufkit.engine.batch import Tokens
from ggufkit.engine.delta_rule import causal_conv1d, gated_delta_rule
from ggufkit.engine.device import CPU, Device, Gpu, torch_failure
from ggufkit.engine.hparams import Rope
from ggufkit.engine.outliers import clipping, norms, scaled
from ggufkit.engine.rope import rotate, rotations
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.group import current_group
from ggufkit.runtime.progress import Reporter
from ggufkit.runtime.torch_modes import full_precision

# As shares of the largest result. Misread strides or heads are wrong by about the whole of it.
_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 2e-2}

Draw = Callable[..., Tensor]  # a random tensor of a shape
Operation = Callable[[Device, Draw], Tensor]


def open_device(name: str, reporter: Reporter) -> Device:
    """`name` is auto, cpu, mps, cuda or cuda:N. Without N, a machine's ranks take its GPUs in turn."""
    group = current_group()
    gpus, has_mps = torch.cuda.device_count(), torch.backends.mps.is_available()
    if is_automatic := name == "auto":
        name = "cuda" if gpus and torch.cuda.is_available() else "mps" if has_mps else "cpu"
    if name == "cpu":
        return CPU
    if name == "cuda" and gpus and group.local_rank:
        name = f"cuda:{group.local_rank % gpus}"
    if not (has_mps if name == "mps" else int(name.partition(":")[2] or 0) < gpus):
        raise GgufkitError(
            f"torch {torch.__version__} finds no device {name}.",
            "Use --device cpu, or install a build of torch for that device.",
        )
    try:
        gpu = checked(_open_gpu(name, reporter))
    except GgufkitError as error:
        if not is_automatic or group.size > 1:  # a rank's note is not shown, and all would wait for its CPU
            raise
        reporter.note(f"The CPU is used, because {name} failed its self-check. {error.message}")
        return CPU
    group.offer(gpu)
    return gpu


def _open_gpu(name: str, reporter: Reporter) -> Gpu:
    place = torch.device(name)
    if name == "mps":
        return Gpu(place, name, 0, reporter)
    try:
        properties = torch.cuda.get_device_properties(place)
    except RuntimeError as error:
        raise torch_failure(name, error) from error
    return Gpu(place, properties.name, 0 if properties.is_integrated else properties.total_memory, reporter)


def checked(gpu: Gpu) -> Gpu:
    with full_precision():
        for name, operation, kind in _operations(gpu):
            try:
                found, expected = gpu.retrying(partial(_run, operation, gpu)), _run(operation, CPU)
            except TypeError as error:  # how MPS refuses a type that this macOS lacks
                raise torch_failure(gpu.name, error) from error
            allowed = _TOLERANCES[kind] * expected.abs().max()
            if found.shape != expected.shape or not ((found - expected).abs() <= allowed).all():
                raise GgufkitError(
                    f"With torch {torch.__version__}, {name} on {gpu.name} does not give the CPU's result.",
                    "Use --device cpu, or another version of torch.",
                )
    return gpu


def _run(operation: Operation, device: Device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return operation(device, lambda *shape: device.upload(torch.randn(shape, generator=generator))).cpu()


def _operations(gpu: Gpu) -> Iterator[tuple[str, Operation, torch.dtype]]:
    for kind, layout in product(dict.fromkeys((torch.float32, gpu.low_precision)), _LAYOUTS):
        name = f"a {str(kind).removeprefix('torch.')} matmul {layout}"
        yield name, partial(_matmul, layout=layout, kind=kind), kind
    # Libraries have other kernels for a few tokens than for many, and for some head dims.
    for kv_heads, (lengths, head_dim) in product((4, 2), (((5,), 64), ((40,), 128), ((9, 5), 64))):
        name = "attention" if kv_heads == 4 else "grouped-query attention"
        operation = partial(_attention, kv_heads=kv_heads, lengths=lengths, head_dim=head_dim)
        yield name, partial(_with_gradients, operation), torch.float32
    yield "linear attention", partial(_with_gradients, _linear_attention), torch.float32
    yield "routing to experts", partial(_with_gradients, _experts), torch.float32
    if gpu.memory:  # else the CPU factorises
        yield "a Cholesky factorisation", _factorisation, torch.float32


_LAYOUTS: dict[str, Callable[[Draw], tuple[Tensor, Tensor]]] = {
    "of plain matrices": lambda draw: (draw(40, 128), draw(96, 128)),
    "of one token": lambda draw: (draw(1, 128), draw(96, 128)),
    "of a slice": lambda draw: (draw(40, 256)[:, 128:], draw(96, 128)),
    "with a transposed weight": lambda draw: (draw(40, 96), draw(96, 128).T),
    "of transposed matrices": lambda draw: (draw(96, 40).T, draw(96, 128).T),
}


def _matmul(device: Device, draw: Draw, layout: str, kind: torch.dtype) -> Tensor:
    x, weight = _LAYOUTS[layout](draw)
    return device.matmul(x, weight if device is CPU else weight.to(kind))


def _attention(device: Device, draw: Draw, kv_heads: int, lengths: tuple[int, ...], head_dim: int) -> Tensor:
    tokens, heads = Tokens.of([range(length) for length in lengths], device), [4, kv_heads, kv_heads]
    q, k, v = tokens.pad(draw(sum(lengths), sum(heads), head_dim)).split(heads, dim=2)  # type: ignore[no-untyped-call]
    turns = rotations(Rope(head_dim, 1e4, "none", 1, 64, 1), tokens.longest, None, device)[tokens.positions]
    q, k = (rotate(rotate(x, turns, "neox"), turns, "interleaved") for x in (q, k))
    mask = attention_mask(tokens, tokens, tokens.longest, causal=True, window=0)
    return tokens.unpad(attention(q, k, v, 0.1, mask, causal=True))


def _linear_attention(device: Device, draw: Draw) -> Tensor:
    q, k, v = causal_conv1d(draw(2, 9, 6 * 16), draw(6 * 16, 4)).reshape(2, 9, 6, 16).chunk(3, dim=2)
    decays, beta = -functional.softplus(draw(2, 9, 2)), draw(2, 9, 2).sigmoid()
    return gated_delta_rule(q, k, v, decays, beta, None, device.widest_float)[0]


def _experts(device: Device, draw: Draw) -> Tensor:
    x = draw(40, 64)
    scores, chosen = functional.layer_norm(x, (64,)).topk(2)
    rows, firsts = chosen[:, 0].argsort(stable=True), chosen[:, 0]
    counts = firsts.new_zeros(64).scatter_add_(0, firsts, torch.ones_like(firsts))
    mixed = functional.gelu(x[rows], approximate="tanh") * scores.softmax(-1)[:, :1]
    return scaled(functional.silu(x).index_add(0, rows, mixed) + counts, clipping(norms(x, device), 1))


def _factorisation(device: Device, draw: Draw) -> Tensor:
    x, solve = draw(96, 256), partial(torch.linalg.solve_triangular, left=False, unitriangular=True)
    upper = torch.linalg.cholesky_ex(x @ x.T / 256).L.T.contiguous()
    return torch.cat([upper, solve(upper.T, solve(upper, draw(8, 96), upper=True), upper=False)])


def _with_gradients(operation: Operation, device: Device, draw: Draw) -> Tensor:
    """Its result and the gradients of all that it draws, each as a share of its largest value."""
    drawn: list[Tensor] = []

    def draw_leaf(*shape: int) -> Tensor:
        drawn.append(draw(*shape).requires_grad_())
        return drawn[-1]

    output = operation(device, draw_leaf)
    results = output.detach(), *torch.autograd.grad(output, drawn, draw(*output.shape))
    return torch.cat([x.flatten() / x.abs().max() for x in results])
