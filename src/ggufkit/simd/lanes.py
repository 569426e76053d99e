"""A vector of 16 float32 values for Numba kernels, with arithmetic that mixes with plain numbers.

LLVM maps it to the registers of whatever CPU runs the kernel. Left to the auto-vectoriser, the
same searches keep their running sums in memory.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from ggufkit.simd import LANES

Lanes: TypeAlias = Any  # these values exist only in compiled code

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTEGERS = ir.VectorType(ir.IntType(32), LANES)
_BYTES = ir.VectorType(ir.IntType(8), LANES)
_FLAGS = ir.VectorType(ir.IntType(1), LANES)
_TAG = 127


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


def _put_tag(typing: Any, vector: Any, tag: Any) -> Any:
    """The values with a number below 128 in place of their lowest bits, so that a minimum brings it along."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        high = builder.and_(builder.bitcast(values[0], _INTEGERS), _INTEGERS([~_TAG] * LANES))
        return builder.bitcast(builder.or_(high, _repeated(builder, values[1], _INTEGERS)), _FLOATS)

    return lanes_type(lanes_type, types.int32), generate


def _get_tag(builder: Any, a: Any) -> Any:
    return builder.sitofp(builder.and_(builder.bitcast(a, _INTEGERS), _INTEGERS([_TAG] * LANES)), _FLOATS)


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
tagged = intrinsic(_put_tag)
tag_of = _operation(_get_tag, 1)


def _address(context: Any, builder: Any, signature: Any, values: Any, vector: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, values[0])
    return builder.bitcast(builder.gep(array.data, [values[1]]), vector.as_pointer())


def _type_load(typing: Any, array: Any, index: Any) -> Any:
    """The 16 values from flat position `index` of a contiguous float32 array."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, signature, values, _FLOATS), align=4, typ=_FLOATS)

    fits = array.dtype == types.float32 and array.layout == "C"
    return (lanes_type(array, types.intp), generate) if fits else None


def _type_store(typing: Any, array: Any, index: Any, vector: Any) -> Any:
    """Put 16 values at flat position `index` of a contiguous float32 or uint8 array."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        data = values[2]
        if array.dtype == types.uint8:
            data = builder.trunc(builder.fptosi(data, _INTEGERS), _BYTES)
        builder.store(data, _address(context, builder, signature, values, data.type), align=1)

    fits = array.dtype in (types.float32, types.uint8) and array.layout == "C"
    return (types.void(array, types.intp, lanes_type), generate) if fits else None


load = intrinsic(_type_load)
store = intrinsic(_type_store)
