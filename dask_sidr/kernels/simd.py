"""Operations on vectors of ``LANES`` cells, written in LLVM for compiled loops to call.

LLVM maps them to whatever the processor has. Left to itself, its vectoriser turns these loops into
masked stores, which are several times slower. Each is a numba *intrinsic*: numba calls it with the
types of its arguments, and it returns a signature and a function that emits the code. The
docstrings say what that code does when it runs.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import cast

from llvmlite import ir
from numba import types
from numba.extending import intrinsic as _intrinsic

from dask_sidr.compat.numba import (
    ArrayStruct,
    Context,
    Signature,
    TypingContext,
    compiles_for,
    for_range,
    stack_variable,
)

LANES = 16

# Callers leave out the first parameter, which no annotation can express.
intrinsic = cast(Callable[[Callable], Callable], _intrinsic)

Intrinsic = tuple[Signature, Callable]
"""What numba asks of an intrinsic: its signature, and the function that emits its LLVM code."""


class _Vectors:
    """Emits vector loads and stores on the array arguments of one intrinsic, given by number."""

    def __init__(
        self,
        context: Context,
        builder: ir.IRBuilder,
        signature: Signature,
        args: Sequence[ir.Value],
        lanes: int = LANES,
    ) -> None:
        self.context, self.builder, self.types, self.args = context, builder, signature.args, args
        self.lanes = lanes

    def array(self, argument: int) -> ArrayStruct:
        """Return numba's structure (data pointer, size) for the array argument of this number."""
        make = self.context.make_array(self.types[argument])
        return make(self.context, self.builder, self.args[argument])

    def _pointer(self, argument: int, index: ir.Value) -> tuple[ir.Value, int]:
        """Emit a pointer to the vector at ``index`` of an array argument; return it and its
        alignment.
        """
        dtype = self.types[argument].dtype
        vector = ir.VectorType(self.context.get_data_type(dtype), self.lanes)
        cell = self.builder.gep(self.array(argument).data, [index])
        return self.builder.bitcast(cell, vector.as_pointer()), dtype.bitwidth // 8

    def load(self, argument: int, index: ir.Value) -> ir.Value:
        """Emit a load of the vector that starts at ``index`` of an array argument."""
        pointer, align = self._pointer(argument, index)
        return self.builder.load(pointer, align=align)

    def store(self, argument: int, index: ir.Value, value: ir.Value) -> None:
        """Emit a store of the vector ``value`` at ``index`` of an array argument."""
        self.builder.store(value, *self._pointer(argument, index))


def _call(builder: ir.IRBuilder, name: str, result: ir.Type, *operands: ir.Value) -> ir.Value:
    """Emit a call of LLVM's built-in function ``name``, which returns the type ``result``."""
    kind = ir.FunctionType(result, [operand.type for operand in operands])
    function = builder.module.globals.get(name) or ir.Function(builder.module, kind, name)
    return builder.call(function, operands)


def _register_lanes(context: Context, array: types.Array) -> int:
    """Return how many cells of a float array fit in one of the processor's vector registers."""
    bits = (
        512 if compiles_for(context, "avx512f") else 256 if compiles_for(context, "avx2") else 128
    )
    return bits // cast(types.Float, array.dtype).bitwidth


def _all(like: ir.Value, value: float) -> ir.Value:
    """Return a constant vector of the same type as ``like``, with ``value`` in every lane."""
    return ir.Constant(like.type, [value] * LANES)


def _broadcast(builder: ir.IRBuilder, like: ir.Value, value: ir.Value) -> ir.Value:
    """Emit a vector of the same type as ``like``, with the run-time ``value`` in every lane."""
    first = builder.insert_element(_all(like, 0.0), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES)([0] * LANES))


def network_step(pairs: Iterable[Sequence[int]], n_runs: int, run_length: int) -> Callable:
    """Return an intrinsic that applies a sorting network to each lane. No value may be NaN.

    Its wires are ``n_runs`` runs of rows of a tile, given by their starts and the rows' pitch.
    """

    @intrinsic
    def apply(
        typing: TypingContext, tile: types.Array, starts: types.Type, pitch: types.Type
    ) -> Intrinsic:
        """Compare and swap the tile's rows as the network says, in one vector of columns."""

        def code(
            context: Context, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
        ) -> None:
            """Emit the code that loads the rows, compares and swaps them, and stores them."""
            firsts = [builder.extract_value(args[1], n) for n in range(n_runs)]
            rows = [
                builder.add(start, builder.mul(args[2], args[2].type(row)))
                for start in firsts
                for row in range(run_length)
            ]
            # A register's lanes at a time, or the wires would not all fit in registers.
            at = _Vectors(context, builder, signature, args, _register_lanes(context, tile))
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
def copy(
    typing: TypingContext, values: types.Array, i: types.Type, tile: types.Array, j: types.Type
) -> Intrinsic:
    """Copy one vector of cells from ``values[i:]`` to ``tile[j:]``."""

    def code(
        context: Context, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> None:
        """Emit the load and the store of one vector."""
        at = _Vectors(context, builder, signature, args)
        at.store(2, args[3], at.load(0, args[1]))

    return types.void(values, types.intp, tile, types.intp), code


@intrinsic
def transpose(
    typing: TypingContext,
    values: types.Array,
    starts: types.Type,
    to: types.Array,
    j: types.Type,
    pitch: types.Type,
) -> Intrinsic:
    """Transpose a square of cells, whose rows are at ``starts`` in ``values``, into ``to[j:]``.

    The rows that it writes are ``pitch`` cells apart.
    """

    def code(
        context: Context, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> None:
        """Emit the transpose, as shuffles of squares that fit in registers."""
        word = args[3].type

        def source(row: int, column: int) -> ir.Value:
            """Emit the offset of a cell of the square in the input."""
            start = builder.load(builder.gep(at.array(1).data, [word(row)]))
            return builder.add(start, word(column))

        def target(row: int, column: int) -> ir.Value:
            """Emit the offset of a cell of the transposed square in the output."""
            return builder.add(builder.add(args[3], builder.mul(args[4], word(row))), word(column))

        n = _register_lanes(context, values)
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
def prefetch(typing: TypingContext, values: types.Array, i: types.Type) -> Intrinsic:
    """Ask the processor to bring ``values[i]`` into cache. That cell need not exist."""

    def code(
        context: Context, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> None:
        """Emit the prefetch instruction."""
        cell = builder.gep(_Vectors(context, builder, signature, args).array(0).data, [args[1]])
        byte, word = builder.bitcast(cell, ir.IntType(8).as_pointer()), ir.IntType(32)
        # For reading, into the nearest cache, as data.
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), byte, word(0), word(3), word(1))

    return types.void(values, types.intp), code


def _comparison(operator: str) -> Callable:
    """Return an intrinsic that compares a vector of cells with a bound by ``operator``."""

    @intrinsic
    def compare(
        typing: TypingContext, values: types.Array, i: types.Type, bound: types.Type
    ) -> Intrinsic:
        """Return a bit for each cell of the vector at ``values[i:]`` that passes, lowest first."""

        def code(
            context: Context, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
        ) -> ir.Value:
            """Emit the comparison, and the conversion of its lanes to the bits of an integer."""
            x = _Vectors(context, builder, signature, args).load(0, args[1])
            mask = builder.fcmp_ordered(operator, x, _broadcast(builder, x, args[2]))
            return builder.zext(builder.bitcast(mask, ir.IntType(LANES)), ir.IntType(64))

        return types.int64(values, types.intp, values.dtype), code

    return compare


less, at_most, greater = _comparison("<"), _comparison("<="), _comparison(">")


@intrinsic
def count_bits(typing: TypingContext, bits: types.Type) -> Intrinsic:
    """Return the number of bits that are set in a 64-bit integer."""
    return types.int64(types.int64), lambda context, builder, _, args: builder.ctpop(args[0])


def _compressed(builder: ir.IRBuilder, x: ir.Value, bits: ir.Value) -> ir.Value:
    """Emit AVX-512 code that moves the lanes of ``x`` whose ``bits`` are set to the front."""
    n = x.type.count
    mask = builder.bitcast(bits, ir.VectorType(ir.IntType(1), n))
    return _call(builder, f"llvm.x86.avx512.mask.compress.v{n}f{512 // n}", x.type, x, x, mask)


def _permuted(context: Context, builder: ir.IRBuilder, x: ir.Value, bits: ir.Value) -> ir.Value:
    """Emit AVX2 code that moves the lanes of ``x`` whose ``bits`` are set to the front.

    AVX2 can only permute eight words, so a table has the permutation for each set of bits.
    """
    n, words = x.type.count, ir.VectorType(ir.IntType(32), 8)
    orders = (sorted(range(8), key=lambda w: not m >> w * n // 8 & 1) for m in range(2**n))
    table = context.insert_const_bytes(builder.module, b"".join(map(bytes, orders)))
    rows = builder.bitcast(table, ir.VectorType(ir.IntType(8), 8).as_pointer())
    order = builder.load(builder.gep(rows, [builder.zext(bits, ir.IntType(64))]), align=1)
    operands = builder.bitcast(x, words), builder.zext(order, words)
    return builder.bitcast(_call(builder, "llvm.x86.avx2.permd", words, *operands), x.type)


@intrinsic
def pack(
    typing: TypingContext,
    values: types.Array,
    i: types.Type,
    bits: types.Type,
    to: types.Array,
    j: types.Type,
) -> Intrinsic:
    """Copy the cells of the vector at ``values[i:]`` whose ``bits`` are set to ``to[j:]``, without
    gaps.

    A whole vector at ``j`` may be overwritten.
    """

    def code(
        context: Context, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> None:
        """Emit the packing for AVX-512, for AVX2, or else one cell at a time."""
        # LLVM's portable forms of this branch on every lane, or crash on vectors that it splits.
        n = _register_lanes(context, values) if compiles_for(context, "avx2") else 1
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
def exchange(
    typing: TypingContext,
    tile: types.Array,
    k: types.Type,
    pitch: types.Type,
    depth: types.Type,
    ends: types.Array,
) -> Intrinsic:
    """Replace one value by another in a vector of sorted columns of a tile, keeping them sorted.

    The columns start at ``k``. The first row of ``ends`` has the values that leave, and the second
    those that enter. The tile has a row of infinities after its ``depth`` rows. No value is NaN.
    """

    def code(
        context: Context, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> None:
        """Emit one pass down the rows that drops the leaving value and inserts the new one."""

        def least(x: ir.Value, y: ir.Value) -> ir.Value:
            """Emit the lane-by-lane minimum of two vectors."""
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
    typing: TypingContext,
    values: types.Array,
    cells: types.Array,
    shift: types.Type,
    tile: types.Array,
    pitch: types.Type,
    valid: types.Array,
    sign: types.Type,
) -> Intrinsic:
    """Copy the vector at each of ``cells + shift``, times ``sign``, to a row of the tile.

    NaN becomes infinity, and ``valid`` gets each lane's number of other values.
    """

    def code(
        context: Context, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> None:
        """Emit the loop that copies the vectors and counts their valid cells."""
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
def remove(
    typing: TypingContext, tile: types.Array, n: types.Type, values: types.Array, i: types.Type
) -> Intrinsic:
    """Take the vector at ``values[i:]`` out of the first ``n`` rows of a sorted tile.

    In each lane the later cells move up by a row, so the tile must have a row more.
    """

    def code(
        context: Context, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> None:
        """Emit the loop over the rows."""
        at, pitch = _Vectors(context, builder, signature, args), args[1].type(LANES)
        gone = at.load(2, args[3])
        with for_range(builder, args[1]) as loop:
            row = builder.mul(loop.index, pitch)
            x, later = at.load(0, row), at.load(0, builder.add(row, pitch))
            at.store(0, row, builder.select(builder.fcmp_ordered("<", x, gone), x, later))

    return types.void(tile, types.intp, values, types.intp), code


@intrinsic
def merged_at(
    typing: TypingContext,
    tile: types.Array,
    n: types.Type,
    ordered: types.Array,
    rank: types.Type,
    out: types.Array,
    j: types.Type,
) -> Intrinsic:
    """Merge the first ``n`` rows of each lane of a sorted tile with the first lane of another, and
    write the values of this ``rank`` to ``out[j:]``.

    The first row of ``ordered`` is -inf and does not count. ``n`` is at most ``rank + 1``.
    """

    def code(
        context: Context, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> None:
        """Emit the loop over the ways of sharing the first values between the two."""
        at, word = _Vectors(context, builder, signature, args), args[3].type

        def every_lane(row: ir.Value) -> ir.Value:
            """Emit a vector that is filled with the first cell of a row of ``ordered``."""
            cell = builder.load(builder.gep(at.array(2).data, [builder.mul(row, word(LANES))]))
            return _broadcast(builder, ir.VectorType(cell.type, LANES)(None), cell)

        least = stack_variable(builder, every_lane(builder.add(args[3], word(1))))
        with for_range(builder, args[1]) as loop:
            x = at.load(0, builder.mul(loop.index, word(LANES)))
            y, so_far = every_lane(builder.sub(args[3], loop.index)), builder.load(least)
            x = builder.select(builder.fcmp_ordered(">", x, y), x, y)
            builder.store(builder.select(builder.fcmp_ordered("<", x, so_far), x, so_far), least)
        at.store(4, args[5], builder.load(least))

    return types.void(tile, types.intp, ordered, types.intp, out, types.intp), code


@intrinsic
def add_weighted(
    typing: TypingContext,
    values: types.Array,
    i: types.Type,
    weights: types.Array,
    j: types.Type,
    n: types.Type,
    sums: types.Array,
) -> Intrinsic:
    """For the first ``n`` lanes whose value is a number, add to the three vectors of ``sums``.

    Those are float64, and gain the value times its weight, that weight, and 1. All lanes are
    loaded, so they must exist.
    """

    def code(
        context: Context, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> None:
        """Emit the masked additions to the three vectors of sums."""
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
def take_sum(typing: TypingContext, sums: types.Array, i: types.Type) -> Intrinsic:
    """Return the sum of the vector at ``sums[i:]``, and set that vector to zero."""

    def code(
        context: Context, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        """Emit the sum, which adds the vector's halves until one lane is left."""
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
