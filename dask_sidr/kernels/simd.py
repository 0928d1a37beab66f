"""Steps on a fixed number of lanes, written as LLVM vectors.

LLVM maps them to whatever the processor has. Left to itself, its vectoriser turns these loops
into masked stores, which are several times slower.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic as _intrinsic

LANES = 16

# Callers leave out the first parameter, which no annotation can express.
intrinsic: Any = _intrinsic


class _Vectors:
    """Loads and stores of ``LANES`` cells of flat arrays, inside one intrinsic."""

    def __init__(self, context: Any, builder: Any, signature: Any, args: Any) -> None:
        self.context, self.builder, self.types, self.args = context, builder, signature.args, args

    def _pointer(self, array: int, index: int) -> tuple[Any, int]:
        kind = self.types[array]
        data = self.context.make_array(kind)(self.context, self.builder, self.args[array]).data
        vector = ir.VectorType(self.context.get_data_type(kind.dtype), LANES)
        cell = self.builder.gep(data, [self.args[index]])
        return self.builder.bitcast(cell, vector.as_pointer()), kind.dtype.bitwidth // 8

    def load(self, array: int, index: int) -> Any:
        pointer, align = self._pointer(array, index)
        return self.builder.load(pointer, align=align)

    def store(self, array: int, index: int, value: Any) -> None:
        self.builder.store(value, *self._pointer(array, index))

    def count(self, array: int, index: int, mask: Any) -> None:
        counts = self.load(array, index)
        self.store(array, index, self.builder.add(counts, self.builder.zext(mask, counts.type)))


def _all(like: Any, value: float) -> Any:
    return ir.Constant(like.type, [value] * LANES)


def _spread(builder: Any, like: Any, value: Any) -> Any:
    first = builder.insert_element(_all(like, 0.0), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES)([0] * LANES))


@intrinsic
def exchange(typing: Any, tile: Any, p: Any, q: Any) -> tuple:
    """Put the lesser of each pair of lanes at ``p`` and the greater at ``q``. None is NaN."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        at = _Vectors(context, builder, signature, args)
        x, y = at.load(0, 1), at.load(0, 2)
        at.store(0, 1, builder.select(builder.fcmp_ordered("<", x, y), x, y))
        at.store(0, 2, builder.select(builder.fcmp_ordered(">", y, x), y, x))

    return types.void(tile, types.intp, types.intp), code


@intrinsic
def copy(typing: Any, values: Any, i: Any, tile: Any, j: Any) -> tuple:
    def code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        at = _Vectors(context, builder, signature, args)
        at.store(2, 3, at.load(0, 1))

    return types.void(values, types.intp, tile, types.intp), code


@intrinsic
def between(typing: Any, values: Any, i: Any, least: Any, most: Any) -> tuple:
    """A bit for each lane that is within the bounds, the first lane's lowest."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        x = _Vectors(context, builder, signature, args).load(0, 1)
        low, high = (_spread(builder, x, bound) for bound in args[2:])
        mask = builder.and_(builder.fcmp_ordered(">=", x, low), builder.fcmp_ordered("<=", x, high))
        return builder.zext(builder.bitcast(mask, ir.IntType(LANES)), ir.IntType(64))

    return types.uint64(values, types.intp, values.dtype, values.dtype), code


@intrinsic
def lowest_bit(typing: Any, bits: Any) -> tuple:
    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(0))

    return types.uint64(types.uint64), code


@intrinsic
def copy_valid(typing: Any, values: Any, i: Any, tile: Any, j: Any, counts: Any, k: Any) -> tuple:
    """Copy lanes with infinity in place of NaN, and count the others."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        at = _Vectors(context, builder, signature, args)
        x = at.load(0, 1)
        valid = builder.fcmp_ordered("ord", x, x)
        at.store(2, 3, builder.select(valid, x, _all(x, float("inf"))))
        at.count(4, 5, valid)

    return types.void(values, types.intp, tile, types.intp, counts, types.intp), code
