"""Vectors of ``LANES`` cells as values that compiled loops can load, combine and store.

LLVM maps them to whatever the processor has. Left to itself, its vectoriser turns the loops that
use them into masked stores, which are several times slower. A comparison gives an integer with a
bit for each lane, the first lane lowest.

Each operation is a function that emits LLVM code, and its docstring says what that code does when
it runs. Callers leave out the first two parameters, ``context`` and ``builder``.
"""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Sequence

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.extending import intrinsic, models, register_model

from dask_sidr.compat.numba import Context, Signature, compiles_for, for_range

LANES = 16
_BYTE, _WORD, _LONG = ir.IntType(8), ir.IntType(32), ir.IntType(64)


class Vector(types.Type):
    """numba's type for a SIMD vector of ``LANES`` cells of one ``dtype``."""

    def __init__(self, dtype: types.Number) -> None:
        """Make the numba type of a SIMD vector whose elements are of ``dtype``."""
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


@register_model(Vector)
def _model(manager: object, vector: Vector) -> models.PrimitiveModel:
    """Tell numba that a ``Vector`` of float32, float64 or int32 is one of LLVM's vectors."""
    cell = {types.float32: ir.FloatType(), types.float64: ir.DoubleType(), types.int32: _WORD}
    return models.PrimitiveModel(manager, vector, ir.VectorType(cell[vector.dtype], LANES))


def _operation(result: types.Type | None = None) -> Callable[[Callable], Callable]:
    """Return a decorator that makes a function which emits LLVM code callable from compiled loops.

    The operation returns the type ``result``, or else a vector of its first argument's dtype. The
    function gets an array as a pointer to its cells, an integer as 64 bits, and a float as a
    vector of the first argument's dtype that has it in every lane.
    """

    def decorate(emit: Callable) -> Callable:
        """Wrap ``emit``, which writes LLVM code, as a numba intrinsic that loops can call."""

        def code(context: Context, builder: IRBuilder, signature: Signature, args: tuple) -> Value:
            """Emit LLVM code for one call of a SIMD operation, after converting its arguments."""
            first, typed_args = signature.args[0], zip(signature.args, args, strict=True)
            return emit(
                context, builder, *(_operand(context, builder, first, *a) for a in typed_args)
            )

        def typed(typing: object, *kinds: Vector) -> tuple[Signature, Callable]:
            """Return the signature and code generator that numba needs of an intrinsic.

            ``kinds`` are the types of one call's arguments. The intrinsic is whichever operation on
            vectors is being decorated, such as ``add``.
            """
            return (result or Vector(kinds[0].dtype))(*kinds), code

        # numba takes the parameters from the signature, and skips the first.
        typed.__signature__ = inspect.signature(functools.partial(emit, None))  # type: ignore[attr-defined]
        return intrinsic(functools.update_wrapper(typed, emit))

    return decorate


def _operand(
    context: Context, builder: IRBuilder, first: Vector, kind: types.Type, value: Value
) -> Value:
    """Emit LLVM code that converts one argument of a SIMD operation, of the numba type ``kind``.

    An array becomes a pointer to its cells, and an integer 64 bits. A float becomes a vector that
    has it in every lane, with the dtype of ``first``, the type of the operation's first argument.
    """
    if isinstance(kind, types.Array):
        return context.make_array(kind)(context, builder, value).data
    if isinstance(kind, types.Integer):
        return context.cast(builder, value, kind, types.int64)
    if isinstance(kind, types.Float):
        return _everywhere(builder, context.cast(builder, value, kind, first.dtype))
    return value


def _everywhere(builder: IRBuilder, cell: Value) -> Value:
    """Emit LLVM code for a SIMD vector that has the scalar ``cell`` in every lane."""
    x = builder.insert_element(ir.VectorType(cell.type, LANES)(None), cell, _WORD(0))
    return builder.shuffle_vector(x, x, ir.VectorType(_WORD, LANES)(None))


def _at(builder: IRBuilder, cells: Value, i: Value, n: int = LANES) -> Value:
    """Emit LLVM code for a pointer to ``cells[i : i + n]`` as one SIMD vector."""
    vector = ir.VectorType(cells.type.pointee, n)
    return builder.bitcast(builder.gep(cells, [i]), vector.as_pointer())


def _flags(builder: IRBuilder, bits: Value, n: int = LANES) -> Value:
    """Emit LLVM code that turns the ``n`` lowest bits of an integer into a vector of booleans."""
    return builder.bitcast(builder.trunc(bits, ir.IntType(n)), ir.VectorType(ir.IntType(1), n))


def _call(builder: IRBuilder, name: str, result: ir.Type, *operands: Value) -> Value:
    """Emit a call of LLVM's built-in function ``name``, which returns the type ``result``."""
    kind = ir.FunctionType(result, [operand.type for operand in operands])
    function = builder.module.globals.get(name) or ir.Function(builder.module, kind, name)
    return builder.call(function, operands)


def _register_lanes(context: Context, cells: Value) -> int:
    """Return how many of an array's cells fit in one of the processor's vector registers."""
    size = 64 if compiles_for(context, "avx512f") else 32 if compiles_for(context, "avx2") else 16
    return size // context.get_abi_sizeof(cells.type.pointee)


def _compared(operator: str, context: Context, builder: IRBuilder, x: Value, y: Value) -> Value:
    """Emit LLVM code that compares two float vectors by ``operator``, giving a bit per lane."""
    flags = builder.fcmp_ordered(operator, x, y)
    return builder.zext(builder.bitcast(flags, ir.IntType(LANES)), _LONG)


def _chosen(operator: str, context: Context, builder: IRBuilder, x: Value, y: Value) -> Value:
    """Emit LLVM code for ``where(x <operator> y, x, y)`` on two vectors: a minimum or maximum."""
    return builder.select(builder.fcmp_ordered(operator, x, y), x, y)


less = _operation(types.int64)(functools.partial(_compared, "<"))
at_most = _operation(types.int64)(functools.partial(_compared, "<="))
greater = _operation(types.int64)(functools.partial(_compared, ">"))
minimum = _operation()(functools.partial(_chosen, "<"))
maximum = _operation()(functools.partial(_chosen, ">"))


@_operation(types.int64)
def is_number(context: Context, builder: IRBuilder, x: Value) -> Value:
    """Return an integer with a bit set for each lane of the SIMD vector ``x`` that is not NaN."""
    return _compared("ord", context, builder, x, x)


@_operation(types.int64)
def count_bits(context: Context, builder: IRBuilder, bits: Value) -> Value:
    """Return the number of bits that are set in an integer."""
    return builder.ctpop(bits)


@_operation()
def load(context: Context, builder: IRBuilder, cells: Value, i: Value) -> Value:
    """Return ``cells[i : i + 16]`` as a SIMD vector. All those cells must exist."""
    return builder.load(_at(builder, cells, i), align=1)


@_operation()
def load_until(context: Context, builder: IRBuilder, cells: Value, i: Value, stop: Value) -> Value:
    """Return ``cells[i : i + 16]`` as a SIMD vector, with NaN from index ``stop`` on.

    The cells from there on are not read, and need not exist. ``stop`` must be at least ``i``.
    """
    pointer, n = _at(builder, cells, i), builder.sub(stop, i)
    vector = pointer.type.pointee
    with builder.if_else(builder.icmp_signed(">=", n, _LONG(LANES)), likely=True) as (
        is_whole,
        is_part,
    ):
        with is_whole:
            whole = builder.load(pointer, align=1), builder.block
        with is_part:
            flags = _flags(builder, builder.sub(builder.shl(_LONG(1), n), _LONG(1)))
            name = f"llvm.masked.load.v{LANES}{vector.element.intrinsic_name}.p0"
            operands = pointer, _WORD(1), flags, vector([float("nan")] * LANES)
            part = _call(builder, name, vector, *operands), builder.block
    either = builder.phi(vector)
    either.add_incoming(*whole)
    either.add_incoming(*part)
    return either


@_operation(types.void)
def store(context: Context, builder: IRBuilder, cells: Value, i: Value, x: Value) -> None:
    """Write the SIMD vector ``x`` to ``cells[i : i + 16]``."""
    builder.store(x, _at(builder, cells, i), align=1)


@_operation(types.void)
def prefetch(context: Context, builder: IRBuilder, cells: Value, i: Value) -> None:
    """Ask the processor to bring ``cells[i]`` into cache. That cell need not exist."""
    byte = builder.bitcast(builder.gep(cells, [i]), _BYTE.as_pointer())
    # For reading, into the nearest cache, as data.
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), byte, _WORD(0), _WORD(3), _WORD(1))


@_operation()
def full_like(context: Context, builder: IRBuilder, like: Value, value: Value) -> Value:
    """Return a vector of the dtype of ``like``, with the float ``value`` in every lane."""
    return value


@_operation()
def where(context: Context, builder: IRBuilder, x: Value, bits: Value, other: Value) -> Value:
    """Return ``x`` in the lanes whose ``bits`` are set, and ``other`` in the rest."""
    return builder.select(_flags(builder, bits), x, other)


@_operation()
def add(context: Context, builder: IRBuilder, x: Value, y: Value) -> Value:
    """Return the sum of two vectors of floats."""
    return builder.fadd(x, y)


@_operation()
def multiply(context: Context, builder: IRBuilder, x: Value, y: Value) -> Value:
    """Return the product of two vectors of floats, in the dtype of ``x``, which may be wider."""
    return builder.fmul(x, builder.fpext(y, x.type))


@_operation()
def tally(context: Context, builder: IRBuilder, counts: Value, bits: Value, change: Value) -> Value:
    """Return a vector of int32 ``counts``, plus ``change`` in the lanes whose ``bits`` are set."""
    changed = builder.add(counts, _everywhere(builder, builder.trunc(change, _WORD)))
    return builder.select(_flags(builder, bits), changed, counts)


@_operation(types.float64)
def total(context: Context, builder: IRBuilder, x: Value) -> Value:
    """Return the sum of a vector of float64, added in the same order on every processor."""
    for bit in reversed(range(LANES.bit_length() - 1)):
        partners = ir.VectorType(_WORD, LANES)([lane ^ 1 << bit for lane in range(LANES)])
        x = builder.fadd(x, builder.shuffle_vector(x, x, partners))
    return builder.extract_element(x, _WORD(0))


@_operation(types.int64)
def pack(
    context: Context, builder: IRBuilder, cells: Value, n: Value, x: Value, bits: Value
) -> Value:
    """Append the lanes of the SIMD vector ``x`` whose ``bits`` are set to ``cells[:n]``.

    Return the new length. All of ``cells[n : n + 16]`` may be overwritten.
    """
    # LLVM's portable forms of this branch on every lane, or crash on vectors that it splits.
    lanes = _register_lanes(context, cells) if compiles_for(context, "avx2") else 1
    for first in range(0, LANES, lanes):
        numbers = ir.VectorType(_WORD, lanes)(list(range(first, first + lanes)))
        part = builder.shuffle_vector(x, x, numbers)
        own = builder.and_(builder.lshr(bits, _LONG(first)), _LONG(2**lanes - 1))
        if compiles_for(context, "avx512f"):
            name = f"llvm.x86.avx512.mask.compress.v{lanes}f{512 // lanes}"
            part = _call(builder, name, part.type, part, part, _flags(builder, own, lanes))
        elif lanes > 1:
            part = _permuted(context, builder, part, own)
        builder.store(part, _at(builder, cells, n, lanes), align=1)
        n = builder.add(n, builder.ctpop(own))
    return n


def _permuted(context: Context, builder: IRBuilder, x: Value, bits: Value) -> Value:
    """Emit AVX2 code that moves the lanes of ``x`` whose ``bits`` are set to the front.

    AVX2 can only permute eight words, so a table has the permutation for each set of bits.
    """
    n, words = x.type.count, ir.VectorType(_WORD, 8)
    orders = (sorted(range(8), key=lambda w: not m >> w * n // 8 & 1) for m in range(2**n))
    table = context.insert_const_bytes(builder.module, b"".join(map(bytes, orders)))
    rows = builder.bitcast(table, ir.VectorType(_BYTE, 8).as_pointer())
    order = builder.load(builder.gep(rows, [bits]), align=1)
    operands = builder.bitcast(x, words), builder.zext(order, words)
    return builder.bitcast(_call(builder, "llvm.x86.avx2.permd", words, *operands), x.type)


@_operation(types.void)
def transpose(
    context: Context, builder: IRBuilder, cells: Value, starts: Value, to: Value, pitch: Value
) -> None:
    """Transpose a 16 x 16 square, whose rows begin at ``starts`` in ``cells``, into ``to``.

    The rows that it writes are ``pitch`` cells apart.
    """
    n = _register_lanes(context, cells)
    mask, half = ir.VectorType(_WORD, n), n // 2
    masks = [mask([lo + k // 2 + k % 2 * n for k in range(n)]) for lo in (0, half)]
    for left, top in itertools.product(range(0, LANES, n), repeat=2):
        firsts = [builder.load(builder.gep(starts, [_LONG(top + k)])) for k in range(n)]
        source, target = builder.gep(cells, [_LONG(left)]), builder.gep(to, [_LONG(top)])
        rows = [builder.load(_at(builder, source, first, n), align=1) for first in firsts]
        # Each round of interleaving moves one bit of a cell's column into its row's number.
        for _ in range(half.bit_length()):
            pairs = zip(rows[:half], rows[half:], strict=True)
            rows = [builder.shuffle_vector(x, y, each) for x, y in pairs for each in masks]
        for k, row in enumerate(rows, start=left):
            builder.store(row, _at(builder, target, builder.mul(pitch, _LONG(k)), n), align=1)


def network_step(pairs: Iterable[Sequence[int]], run_length: int) -> Callable:
    """Return a SIMD operation that applies a sorting network to 16 columns of an array at once.

    ``pairs`` lists the rows to compare and swap. They are numbered through one or more runs of
    ``run_length`` consecutive rows of the array, which has no NaN.
    """

    @_operation(types.void)
    def apply(context: Context, builder: IRBuilder, tile: Value, runs: Value, pitch: Value) -> None:
        """Apply a sorting network's comparisons and swaps to rows of ``tile``, in 16 columns.

        ``runs`` is a tuple with the offset of the first row of each run of consecutive rows, and
        rows lie ``pitch`` cells apart.
        """
        firsts = [builder.extract_value(runs, run) for run in range(runs.type.count)]
        offsets = [builder.mul(pitch, _LONG(row)) for row in range(run_length)]
        # A register's lanes at a time, or the wires would not all fit in registers.
        n = _register_lanes(context, tile)
        with for_range(builder, _LONG(LANES // n)) as part:
            columns = builder.gep(tile, [builder.mul(part.index, _LONG(n))])
            rows = [_at(builder, columns, builder.add(a, b), n) for a in firsts for b in offsets]
            wires = [builder.load(row, align=1) for row in rows]
            for i, j in pairs:
                x, y = wires[i], wires[j]
                wires[i] = _chosen("<", context, builder, x, y)
                wires[j] = _chosen(">", context, builder, y, x)
            for row, wire in zip(rows, wires, strict=True):
                builder.store(wire, row, align=1)

    return apply
