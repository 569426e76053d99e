"""A vector of 16 float32 values for Numba kernels, with arithmetic that mixes with plain numbers.

LLVM maps it to the registers of whatever CPU runs the kernel. Left to the auto-vectoriser, the
same searches keep their running sums in memory.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from ggufkit.simd import LANES

Lanes: TypeAlias = Any  # these values exist only in compiled code

# Adding this to a value below 2²² rounds it to an integer, which the sum's low bits then hold.
ROUNDER = 1.5 * 2**23

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTEGERS = ir.VectorType(ir.IntType(32), LANES)
_BYTES = ir.VectorType(ir.IntType(8), LANES)
_FLAGS = ir.VectorType(ir.IntType(1), LANES)


class _VectorType(types.Type):  # type: ignore[misc]
    pass


lanes_type, _mask = _VectorType("Lanes"), _VectorType("LaneMask")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _FLOATS if kind == lanes_type else _FLAGS)


def _repeated(builder: Any, number: Any, vector: Any) -> Any:
    single = builder.insert_element(vector(ir.Undefined), number, ir.IntType(32)(0))
    return builder.shuffle_vector(single, single, _INTEGERS(None))


def _as_vector(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    if isinstance(kind, _VectorType):
        return value
    return _repeated(builder, context.cast(builder, value, kind, types.float32), _FLOATS)


def _operation(emit: Callable[..., Any], arity: int, result: Any = lanes_type) -> Any:
    """A compiled function of `arity` vectors or numbers, whose body is `emit(builder, *vectors)`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values, signature.args, strict=True)
        return emit(builder, *(_as_vector(context, builder, value, kind) for value, kind in pairs))

    typers = {
        1: lambda typing, a: (result(a), generate),
        2: lambda typing, a, b: (result(a, b), generate),
        3: lambda typing, a, b, c: (result(a, b, c), generate),
    }
    return intrinsic(typers[arity])


def _define_operator(symbol: Any, operation: Any) -> None:
    def choose(a, b):  # type: ignore[no-untyped-def]  # Numba wants the signature of the lambda
        return (lambda a, b: operation(a, b)) if lanes_type in (a, b) else None

    overload(symbol, jit_options={"forceinline": True})(choose)


def _arithmetic(instruction: str) -> Any:
    # "contract" allows fused multiply-adds, and none of fast-math's other liberties.
    return _operation(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"]), 2)


def _comparison(sign: str) -> Any:
    return _operation(lambda builder, a, b: builder.fcmp_ordered(sign, a, b), 2, _mask)


def _llvm_function(name: str) -> Any:
    def emit(builder: Any, a: Any) -> Any:
        signature = ir.FunctionType(_FLOATS, [_FLOATS])
        return builder.call(
            cgutils.get_or_insert_function(builder.module, signature, f"{name}.v{LANES}f32"), [a]
        )

    return _operation(emit, 1)


def _keep_exponent(builder: Any, a: Any) -> Any:
    exponent = builder.and_(builder.bitcast(a, _INTEGERS), _INTEGERS([0x7F800000] * LANES))
    return builder.bitcast(exponent, _FLOATS)


def shuffled(builder: Any, a: Any, b: Any, places: Iterable[int]) -> Any:
    """Emits the vector of those places of `a` and `b`, which are counted on from one to the other."""
    places = list(places)
    return builder.shuffle_vector(a, b, ir.VectorType(ir.IntType(32), len(places))(places))


def _add_lanes(builder: Any, a: Any) -> Any:
    while half := a.type.count // 2:
        a = builder.fadd(*(shuffled(builder, a, a, range(first, first + half)) for first in (0, half)))
    return builder.extract_element(a, ir.IntType(32)(0))


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define_operator(getattr(operator, _name), _arithmetic(_instruction))
for _name, _sign in {"lt": "<", "gt": ">"}.items():
    _define_operator(getattr(operator, _name), _comparison(_sign))

splat = _operation(lambda builder, a: a, 1)
where = _operation(lambda builder, mask, a, b: builder.select(mask, a, b), 3)
# Both give their second argument when the first is NaN, so clamping also repairs 0/0.
minimum = _operation(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b), 2)
maximum = _operation(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b), 2)
magnitude = _llvm_function("llvm.fabs")
rint = _llvm_function("llvm.rint")
square_root = _llvm_function("llvm.sqrt")
power_of_two_below = _operation(_keep_exponent, 1)
total = _operation(_add_lanes, 1, types.float32)


def address(context: Any, builder: Any, signature: Any, values: Any, kind: Any, argument: int = 0) -> Any:
    """Emits a pointer into that argument, an array, at the flat position that the next argument gives."""
    array = context.make_array(signature.args[argument])(context, builder, values[argument])
    return builder.bitcast(builder.gep(array.data, [values[argument + 1]]), kind.as_pointer())


def align_stack(function: Any) -> None:
    """Vectors that LLVM keeps on the stack would otherwise straddle cache lines."""
    function.attributes.add("nounwind")  # llvmlite writes an alignment only beside another attribute
    function.attributes.alignstack = 64


def _holds_lanes(array: Any) -> bool:
    return array.dtype in (types.float32, types.uint8) and array.layout == "C"


def _type_load(typing: Any, array: Any, index: Any) -> Any:
    """The 16 values from flat position `index` of a contiguous float32 or uint8 array."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = _BYTES if array.dtype == types.uint8 else _FLOATS
        data = builder.load(address(context, builder, signature, values, kind), align=1, typ=kind)
        return builder.uitofp(data, _FLOATS) if kind is _BYTES else data

    return (lanes_type(array, types.intp), generate) if _holds_lanes(array) else None


def _type_store(typing: Any, array: Any, index: Any, vector: Any) -> Any:
    """Put 16 values at flat position `index` of a contiguous float32 or uint8 array."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        data = values[2]
        align_stack(builder.function)
        if array.dtype == types.uint8:
            data = builder.trunc(builder.fptosi(data, _INTEGERS), _BYTES)
        builder.store(data, address(context, builder, signature, values, data.type), align=1)

    return (types.void(array, types.intp, lanes_type), generate) if _holds_lanes(array) else None


load = intrinsic(_type_load)
store = intrinsic(_type_store)
