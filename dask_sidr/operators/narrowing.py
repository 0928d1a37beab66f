"""Exact quantiles of groups too large for memory, a few bits of the answer per pass.

Values are mapped to unsigned integers of the same order. Each pass counts the next digit of those
that share the digits found so far, which is mergeable state, and so finds one more digit.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from dask_sidr.kernels import ranks
from dask_sidr.operators.indexing import full_sizes
from dask_sidr.operators.order import Quantile
from dask_sidr.operators.reducer import Mergeable, State
from dask_sidr.planner.budget import Scratch
from dask_sidr.planner.groups import Groups


class Narrowing(Mergeable):
    """One pass over the data, which finds ``digit_bits`` more bits of each group's quantiles.

    All passes but the first look up the result of the one before.
    """

    takes_values = False

    def __init__(self, quantile: Quantile, known_bits: int, digit_bits: int) -> None:
        """Set up one pass of a radix selection, for exact quantiles of groups too large for memory.

        Earlier passes found the leading ``known_bits`` bits of each wanted value, and this one
        finds the next ``digit_bits``.
        """
        self.name, self.quantile, self.known_bits = quantile.name, quantile, known_bits
        self.digit_bits = digit_bits
        self.unknown_bits = 8 * quantile.work_dtype.itemsize - known_bits - digit_bits
        n_ranks = 2 * len(quantile.q)
        # The digits found, the rank among the values that share them, and the valid cells.
        self.found_dtype = np.dtype([("key", "u8", n_ranks), ("rank", "i8", n_ranks), ("n", "i8")])
        self.dtype = self.found_dtype if self.unknown_bits else quantile.dtype
        self.extra = () if self.unknown_bits else quantile.extra
        self.fold_scratch = Scratch(per_cell=64, per_output=self.state_bytes)

    def start(self, shape: tuple[int, ...]) -> State:
        """Return the initial partial results for one pass of a radix selection of quantiles.

        They are zero counts of each possible next digit, and space for the digits that earlier
        passes found.
        """
        counts = np.zeros((*shape, 2 * len(self.quantile.q), 2**self.digit_bits), np.int64)
        return [counts, np.zeros(shape, self.found_dtype)]

    def fold(self, state: State, values: np.ndarray, groups: Sequence[Groups]) -> None:
        """Count each group's values by their next few bits, for a radix selection of quantiles.

        Only values that begin with the bits that earlier passes found are counted. The counts are
        added to ``state``.
        """
        counts, found = state
        if self.known_bits:
            result, corner = self.earlier
            found[...] = result[
                np.ix_(*map(np.subtract, (axis.outputs for axis in groups), corner))
            ]
        for index in itertools.product(*(np.flatnonzero(axis.sizes) for axis in groups)):
            members = [g.take(np.array([i])).members() for g, i in zip(groups, index, strict=True)]
            cells = values[np.ix_(*members)].astype(self.quantile.work_dtype, copy=False)
            keys = _keys(cells[cells == cells]) >> self.unknown_bits
            prefixes = found["key"][index]
            for prefix in np.unique(prefixes):
                digits = keys[keys >> self.digit_bits == prefix] & (2**self.digit_bits - 1)
                tally = np.bincount(digits.astype(np.intp), minlength=2**self.digit_bits)
                counts[index][prefixes == prefix] += tally

    def join(self, state: State, other: State) -> None:
        """Add the counts by digit in ``other`` to ``state``, in a radix selection of quantiles."""
        state[0] += other[0]
        state[1][...] = other[1]

    def finish(self, state: State, groups: Sequence[Groups]) -> np.ndarray:
        """End one pass of a radix selection: find the next bits of each quantile from the counts.

        Return the bits found so far, for the next pass, or the quantiles after the last pass.
        """
        counts, found = state
        wanted, reach = self.quantile.wanted, np.cumsum(counts, axis=-1, out=counts)
        if not self.known_bits:
            found["n"] = reach[..., 0, -1]
            found["rank"] = ranks.positions(found["n"], wanted)[0].reshape(found["rank"].shape)
        passed = reach[..., :-1] <= found["rank"][..., None]
        found["rank"] -= reach[..., :-1].max(axis=-1, where=passed, initial=0)
        found["key"] = found["key"] << self.digit_bits | passed.sum(axis=-1).astype(np.uint64)
        if self.unknown_bits:
            return found
        pairs = _values(found["key"], self.quantile.work_dtype)
        values = self.quantile.from_pairs(pairs, found["n"], full_sizes(groups))
        return values.reshape(*found.shape, *self.extra)


def _keys(values: np.ndarray) -> np.ndarray:
    """Return floats or times, none of which is missing, as unsigned integers of the same order."""
    bits, sign = values.view(f"u{values.itemsize}"), 1 << 8 * values.itemsize - 1
    return bits ^ sign if values.dtype.kind in "mM" else np.where(bits & sign, ~bits, bits | sign)


def _values(keys: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Turn unsigned sort keys back into the floats or times of ``dtype`` that `_keys` got."""
    keys, sign = keys.astype(f"u{dtype.itemsize}"), 1 << 8 * dtype.itemsize - 1
    if dtype.kind in "mM":
        return (keys ^ sign).view(dtype)
    bits = np.where(keys & sign, keys ^ sign, ~keys)
    # A group with no valid cell has found no number.
    return np.where(~keys == 0, 0, bits.view(dtype))


def passes(quantile: Quantile) -> list[Narrowing]:
    """Return an operator for each pass over the data that finds exact quantiles by radix selection.

    Each pass finds a few more bits. The passes are as few as keep one group's counts small beside
    the working memory.
    """
    room = quantile.setting.kernel_bytes // (16 * len(quantile.q))
    digit_bits = next((bits for bits in (16, 8) if 2**bits <= room), 4)
    total_bits = 8 * quantile.work_dtype.itemsize
    return [Narrowing(quantile, known, digit_bits) for known in range(0, total_bits, digit_bits)]
