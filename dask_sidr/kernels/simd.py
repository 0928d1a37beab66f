"""Steps on a fixed number of lanes, written as LLVM vectors.

LLVM maps them to whatever the processor has. Left to itself, its vectoriser turns these loops
into masked stores, which are several times slower.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic as _intrinsic

from dask_sidr.compat.numba import compiles_for, for_range, stack_variable

LANES = 16

# Callers leave out the first parameter, which no annotation can express.
intrinsic: Any = _intrinsic


class _Vectors:
    """Loads and stores of so many cells of flat arrays, inside one intrinsic."""

    def __init__(
        self, context: Any, builder: Any, signature: Any, args: Any, lanes: int = LANES
    ) -> None:
        self.context, self.builder, self.types, self.args = context, builder, signature.args, args
        self.lanes = lanes

    def array(self, argument: int) -> Any:
        make = self.context.make_array(self.types[argument])
        return make(self.context, self.builder, self.args[argument])

    def _pointer(self, argument: int, index: Any) -> tuple[Any, int]:
        dtype = self.types[argument].dtype
        vector = ir.VectorType(self.context.get_data_type(dtype), self.lanes)
        cell = self.builder.gep(self.array(argument).data, [index])
        return self.builder.bitcast(cell, vector.as_pointer()), dtype.bitwidth // 8

    def load(self, argument: int, index: Any) -> Any:
        pointer, align = self._pointer(argument, index)
        return self.builder.load(pointer, align=align)

    def store(self, argument: int, index: Any, value: Any) -> None:
        self.builder.store(value, *self._pointer(argument, index))


def _call(builder: Any, name: str, result: Any, *operands: Any) -> Any:
    """One of LLVM's own instructions, with the type of its result."""
    kind = ir.FunctionType(result, [operand.type for operand in operands])
    function = builder.module.globals.get(name) or ir.Function(builder.module, kind, name)
    return builder.call(function, operands)


def _register_lanes(context: Any, dtype: Any) -> int:
    """How many cells fit in one of the processor's vector registers."""
    bits = (
        512 if compiles_for(context, "avx512f") else 256 if compiles_for(context, "avx2") else 128
    )
    return bits // dtype.bitwidth


def _all(like: Any, value: float) -> Any:
    return ir.Constant(like.type, [value] * LANES)


def _broadcast(builder: Any, like: Any, value: Any) -> Any:
    first = builder.insert_element(_all(like, 0.0), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES)([0] * LANES))


def network_step(pairs: Iterable[Sequence[int]], n_runs: int, run_length: int) -> Any:
    """A step that applies a comparator network in registers, lane by lane. No value is NaN.

    Its wires are ``n_runs`` runs of rows of a tile, given by their starts and the rows' pitch.
    """

    @intrinsic
    def apply(typing: Any, tile: Any, starts: Any, pitch: Any) -> tuple:
        def code(context: Any, builder: Any, signature: Any, args: Any) -> None:
            firsts = [builder.extract_value(args[1], n) for n in range(n_runs)]
            rows = [
                builder.add(start, builder.mul(args[2], args[2].type(row)))
                for start in firsts
                for row in range(run_length)
            ]
            # A register's lanes at a time, or the wires would not all fit in registers.
            at = _Vectors(context, builder, signature, args, _register_lanes(context, tile.dtype))
            with for_range(builder, args[2].type(LANES // at.lanes)) as loop:
                lane = builder.mul(loop.index, args[2].type(at.lanes))
                offsets = [builder.add(row, lane) for row in rows]
                wires = [at.load(0, offset) for offset in offsets]
                for i, j in pairs:
                    x, y = wires[i], wires[j]
                    wires[i] = builder.select(builder.fcmp_ordered("<", x, y), x, y)
                    wires[j] = builder.select(builder.fcmp_ordered(">", y, x), y, x)
                for offset, wire in zip(offsets, wires, strict=True):
                    at.store(0, offset, wire)

        return types.void(tile, types.UniTuple(types.intp, n_runs), types.intp), code

    return apply


@intrinsic
def copy(typing: Any, values: Any, i: Any, tile: Any, j: Any) -> tuple:
    def code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        at = _Vectors(context, builder, signature, args)
        at.store(2, args[3], at.load(0, args[1]))

    return types.void(values, types.intp, tile, types.intp), code


@intrinsic
def transpose(typing: Any, values: Any, starts: Any, to: Any, j: Any, pitch: Any) -> tuple:
    """Turn a square of cells whose rows are at ``starts`` into rows that are ``pitch`` apart."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        word = args[3].type

        def source(row: int, column: int) -> Any:
            start = builder.load(builder.gep(at.array(1).data, [word(row)]))
            return builder.add(start, word(column))

        def target(row: int, column: int) -> Any:
            return builder.add(builder.add(args[3], builder.mul(args[4], word(row))), word(column))

        n = _register_lanes(context, values.dtype)
        at, half = _Vectors(context, builder, signature, args, n), n // 2
        mask = ir.VectorType(ir.IntType(32), n)
        masks = [mask([lo + k // 2 + k % 2 * n for k in range(n)]) for lo in (0, half)]
        for left, top in itertools.product(range(0, LANES, n), repeat=2):
            rows = [at.load(0, source(top + k, left)) for k in range(n)]
            # Each round of interleaving moves one bit of a cell's column into its row's number.
            for _ in range(half.bit_length()):
                pairs = zip(rows[:half], rows[half:], strict=True)
                rows = [builder.shuffle_vector(x, y, each) for x, y in pairs for each in masks]
            for k, row in enumerate(rows):
                at.store(2, target(left + k, top), row)

    return types.void(values, starts, to, types.intp, types.intp), code


@intrinsic
def prefetch(typing: Any, values: Any, i: Any) -> tuple:
    """Ask for a cell to be brought into cache. It need not exist."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        cell = builder.gep(_Vectors(context, builder, signature, args).array(0).data, [args[1]])
        byte, word = builder.bitcast(cell, ir.IntType(8).as_pointer()), ir.IntType(32)
        # For reading, into the nearest cache, as data.
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), byte, word(0), word(3), word(1))

    return types.void(values, types.intp), code


def _comparison(operator: str) -> Any:
    """A step that gives a bit for each lane that passes, the first lane's lowest."""

    @intrinsic
    def compare(typing: Any, values: Any, i: Any, bound: Any) -> tuple:
        def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            x = _Vectors(context, builder, signature, args).load(0, args[1])
            mask = builder.fcmp_ordered(operator, x, _broadcast(builder, x, args[2]))
            return builder.zext(builder.bitcast(mask, ir.IntType(LANES)), ir.IntType(64))

        return types.int64(values, types.intp, values.dtype), code

    return compare


less, at_most, greater = _comparison("<"), _comparison("<="), _comparison(">")


@intrinsic
def count_bits(typing: Any, bits: Any) -> tuple:
    return types.int64(types.int64), lambda context, builder, _, args: builder.ctpop(args[0])


def _compressed(builder: Any, x: Any, bits: Any) -> Any:
    n = x.type.count
    mask = builder.bitcast(bits, ir.VectorType(ir.IntType(1), n))
    return _call(builder, f"llvm.x86.avx512.mask.compress.v{n}f{512 // n}", x.type, x, x, mask)


def _permuted(context: Any, builder: Any, x: Any, bits: Any) -> Any:
    """AVX2 can only permute eight words, so a table has the permutation for each set of bits."""
    n, words = x.type.count, ir.VectorType(ir.IntType(32), 8)
    orders = (sorted(range(8), key=lambda w: not m >> w * n // 8 & 1) for m in range(2**n))
    table = context.insert_const_bytes(builder.module, b"".join(map(bytes, orders)))
    rows = builder.bitcast(table, ir.VectorType(ir.IntType(8), 8).as_pointer())
    order = builder.load(builder.gep(rows, [builder.zext(bits, ir.IntType(64))]), align=1)
    operands = builder.bitcast(x, words), builder.zext(order, words)
    return builder.bitcast(_call(builder, "llvm.x86.avx2.permd", words, *operands), x.type)


@intrinsic
def pack(typing: Any, values: Any, i: Any, bits: Any, to: Any, j: Any) -> tuple:
    """Put the lanes whose bits are set side by side. A whole vector at ``j`` may be overwritten."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        # LLVM's portable forms of this branch on every lane, or crash on vectors that it splits.
        n = _register_lanes(context, values.dtype) if compiles_for(context, "avx2") else 1
        at, place = _Vectors(context, builder, signature, args, n), args[4]
        firsts = [args[1].type(first) for first in range(0, LANES, n)]
        parts = [at.load(0, builder.add(args[1], first)) for first in firsts]
        for first, part in zip(firsts, parts, strict=True):
            bits = builder.trunc(builder.lshr(args[2], first), ir.IntType(n))
            if compiles_for(context, "avx512f"):
                part = _compressed(builder, part, bits)
            elif n > 1:
                part = _permuted(context, builder, part, bits)
            at.store(3, place, part)
            place = builder.add(place, builder.ctpop(builder.zext(bits, place.type)))

    return types.void(values, types.intp, types.int64, to, types.intp), code


@intrinsic
def exchange(typing: Any, tile: Any, k: Any, pitch: Any, depth: Any, ends: Any) -> tuple:
    """In sorted lanes, replace the value in the first row of ``ends`` by that in the second.

    The tile has a row of infinities after its ``depth`` rows. No value is NaN.
    """

    def code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def least(x: Any, y: Any) -> Any:
            return builder.select(builder.fcmp_ordered("<", x, y), x, y)

        at, (k, pitch, depth) = _Vectors(context, builder, signature, args), args[1:4]
        leaving, entering = at.load(4, k), at.load(4, builder.add(k, pitch))
        # The larger of the entering value and the row above, which is the next to be placed.
        carried, current = stack_variable(builder, entering), stack_variable(builder, at.load(0, k))
        with for_range(builder, depth) as loop:
            row = builder.add(k, builder.mul(loop.index, pitch))
            own, below = builder.load(current), at.load(0, builder.add(row, pitch))
            builder.store(below, current)
            x = builder.select(builder.fcmp_ordered("<", own, leaving), own, below)
            at.store(0, row, least(builder.load(carried), x))
            builder.store(
                builder.select(builder.fcmp_ordered(">", x, entering), x, entering), carried
            )

    return types.void(tile, types.intp, types.intp, types.intp, ends), code


@intrinsic
def gather_valid(
    typing: Any, values: Any, cells: Any, shift: Any, tile: Any, pitch: Any, valid: Any, sign: Any
) -> tuple:
    """Copy the lanes at ``cells + shift``, times ``sign``, to rows, and count the valid ones.

    NaN becomes infinity.
    """

    def code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        at = _Vectors(context, builder, signature, args)
        cells, zero = at.array(1), args[2].type(0)
        total = stack_variable(builder, ir.VectorType(ir.IntType(32), LANES)(None))
        with for_range(builder, cells.nitems) as loop:
            x = at.load(
                0, builder.add(builder.load(builder.gep(cells.data, [loop.index])), args[2])
            )
            x = builder.fmul(x, _broadcast(builder, x, args[6]))
            valid = builder.fcmp_ordered("ord", x, x)
            row = builder.mul(loop.index, args[4])
            at.store(3, row, builder.select(valid, x, _all(x, float("inf"))))
            count = builder.load(total)
            builder.store(builder.add(count, builder.zext(valid, count.type)), total)
        at.store(5, zero, builder.load(total))

    return types.void(values, cells, types.intp, tile, types.intp, valid, values.dtype), code


@intrinsic
def add_weighted(
    typing: Any, values: Any, i: Any, weights: Any, j: Any, n: Any, sums: Any
) -> tuple:
    """For the first ``n`` lanes whose value is a number, add to the three vectors of ``sums``.

    Those are float64, and gain the value times its weight, that weight, and 1. All lanes are
    loaded, so they must exist.
    """

    def code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        at = _Vectors(context, builder, signature, args)
        x, weight = at.load(0, args[1]), at.load(2, args[3])
        term = builder.fmul(x if x.type == weight.type else builder.fpext(x, weight.type), weight)
        wanted = _broadcast(builder, weight, builder.sitofp(args[4], ir.DoubleType()))
        lanes = ir.Constant(weight.type, [float(lane) for lane in range(LANES)])
        valid = builder.fcmp_ordered("ord", x, x)
        valid = builder.and_(valid, builder.fcmp_ordered("<", lanes, wanted))
        for row, more in enumerate((term, weight, _all(weight, 1.0))):
            place = args[1].type(row * LANES)
            more = builder.select(valid, more, _all(weight, 0.0))
            at.store(5, place, builder.fadd(at.load(5, place), more))

    return types.void(values, types.intp, weights, types.intp, types.intp, sums), code


@intrinsic
def take_sum(typing: Any, sums: Any, i: Any) -> tuple:
    """The sum of one vector, added up by halves, which leaves it zero."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        at, lanes = (
            _Vectors(context, builder, signature, args),
            ir.VectorType(ir.IntType(32), LANES),
        )
        x, half = at.load(0, args[1]), LANES
        at.store(0, args[1], _all(x, 0.0))
        while half := half // 2:
            partner = lanes([lane ^ half for lane in range(LANES)])
            x = builder.fadd(x, builder.shuffle_vector(x, x, partner))
        return builder.extract_element(x, ir.IntType(32)(0))

    return sums.dtype(sums, types.intp), code
