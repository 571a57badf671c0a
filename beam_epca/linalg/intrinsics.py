"""SIMD and prefetch instructions for `kernels`, which Numba does not generate from short loops.

Each function takes C-contiguous float64 arrays and offsets into their flattened data. None of them
checks bounds.
"""

from typing import Any

import numba
from llvmlite import ir
from numba.extending import intrinsic

# The float64 values of one cache line.
LANE_COUNT = 8
_VECTOR = ir.VectorType(ir.DoubleType(), LANE_COUNT)
_INT32 = ir.IntType(32)
_FLOAT64_ALIGNMENT = 8
# The arguments of llvm.prefetch that mean: for reading, into all cache levels, as data.
_PREFETCH_FLAGS = (_INT32(0), _INT32(3), _INT32(1))


@intrinsic  # type: ignore[untyped-decorator]
def add_scaled_lanes(
    typing_context: Any,
    target: Any,
    target_offset: Any,
    source: Any,
    source_offset: Any,
    scale: Any,
) -> Any:
    """Add `scale` times `LANE_COUNT` consecutive values of `source` to those of `target`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target_pointer = _get_pointer(context, builder, signature.args[0], *arguments[:2])
        source_pointer = _get_pointer(context, builder, signature.args[2], *arguments[2:4])
        scales = _VECTOR(None)
        for lane in range(LANE_COUNT):
            scales = builder.insert_element(scales, arguments[4], _INT32(lane))
        terms = builder.fmul(scales, builder.load(source_pointer, align=_FLOAT64_ALIGNMENT))
        sums = builder.fadd(terms, builder.load(target_pointer, align=_FLOAT64_ALIGNMENT))
        builder.store(sums, target_pointer, align=_FLOAT64_ALIGNMENT)

    return numba.void(target, numba.intp, source, numba.intp, numba.float64), generate_code


@intrinsic  # type: ignore[untyped-decorator]
def prefetch(typing_context: Any, array: Any, offset: Any) -> Any:
    """Start loading the value at `offset` into the cache, without waiting for it."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = _get_pointer(context, builder, signature.args[0], *arguments)
        address = builder.bitcast(pointer, ir.IntType(8).as_pointer())
        function_type = ir.FunctionType(ir.VoidType(), [address.type, _INT32, _INT32, _INT32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [address.type], function_type)
        builder.call(function, [address, *_PREFETCH_FLAGS])

    return numba.void(array, numba.intp), generate_code


def _get_pointer(context: Any, builder: Any, array_type: Any, array: Any, offset: Any) -> Any:
    """Return the address of the vector that starts at `offset` in `array`."""
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [offset]), _VECTOR.as_pointer())
