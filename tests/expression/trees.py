"""Random expressions, which are run alike on lazy and on loaded xarray objects."""

import numpy as np
import xarray as xr

import dask_sidr as sidr

SIZES = {"day": 23, "row": 5, "col": 7}


def dataset():
    rng = np.random.default_rng(0)
    shape = tuple(SIZES.values())
    u = rng.normal(0, 9, shape).astype("f4")
    u[rng.random(shape) < 0.15] = np.nan
    variables = {
        "u": (tuple(SIZES), u),
        "v": (("col", "day", "row"), rng.normal(3, 2, (7, 23, 5))),
        "n": (tuple(SIZES), rng.integers(-40, 40, shape).astype("i2")),
        "land": (("row", "col"), rng.integers(0, 3, shape[1:]).astype("i1")),
    }
    coords = {dim: rng.permutation(n) if dim == "col" else np.arange(n) for dim, n in SIZES.items()}
    return xr.Dataset(variables, coords)


def openers(folder):
    """The same data through each opener, with another chunking for each variable."""
    chunks = {"u": (4, 5, 7), "v": (3, 10, 2), "n": (6, 2, 4), "land": (5, 4)}
    data = dataset()
    encoding = {name: {"chunks": each} for name, each in chunks.items()}
    data.to_zarr(folder / "d.zarr", zarr_format=2, encoding=encoding)
    data.to_netcdf(folder / "d.nc", format="NETCDF3_64BIT_DATA", engine="netcdf4")
    for n, days in enumerate([slice(9), slice(9, 10), slice(10, None)]):
        encoding = {"u": {"zlib": True, "chunksizes": (1, 5, 4)}}
        data.isel(day=days).to_netcdf(folder / f"part{n}.nc", encoding=encoding)
    minimal = {"data_vars": "minimal", "coords": "minimal", "compat": "override"}
    return {
        "zarr": sidr.open(folder / "d.zarr"),
        "netcdf3": sidr.open(folder / "d.nc"),
        "series": sidr.open(folder / "part*.nc"),
        "open_zarr": xr.open_zarr(folder / "d.zarr"),
        "open_mfdataset": xr.open_mfdataset(sorted(folder.glob("part*.nc")), **minimal),
        "chunked": data.chunk(day=5, col=3),
    }


def _signed(a):
    return a.astype("i4") if a.dtype.kind in "bu" else a


UNARY = [
    lambda a: a - 273.15,
    lambda a: 2 * _signed(a) + 1,
    lambda a: a / np.float64(3),
    lambda a: -abs(_signed(a)),
    lambda a: _signed(a) ** 2,
    lambda a: _signed(a) // 3 % 5,
    lambda a: a > 1,
    lambda a: (a > 0).astype("u1") * 200,
    lambda a: a.isnull(),
    lambda a: a.fillna(7),
    lambda a: _signed(a).clip(-2, 4),
    lambda a: a.astype("f4").round(1),
    lambda a: a.fillna(0).clip(min=-99, max=99).astype("i4") if a.dtype.kind == "f" else a,
    lambda a: np.sqrt(abs(a.astype("f8"))),
    lambda a: a.where(a < 5),
    lambda a: a.where(a != 0, 3),
    lambda a: a.transpose(*reversed(a.dims)),
]
BINARY = [
    lambda a, b: _signed(a) - b,
    lambda a, b: a * b,
    lambda a, b: a / _signed(b),
    lambda a, b: a <= b,
    lambda a, b: (a > 0) & ~(b > 2) | (a == b),
    lambda a, b: np.hypot(a.astype("f4"), b),
    lambda a, b: np.fmax(a, b),
    lambda a, b: a.where(b > 0),
    lambda a, b: xr.where(a > b, a, b),
    lambda a, b: a.where(b.notnull(), b.astype(a.dtype) if b.dtype.kind != "f" else 0),
]


def _selection(rng):
    """One that the same seed makes alike on any array."""
    dim, kind, seed = str(rng.choice(list(SIZES))), rng.integers(11), rng.integers(2**16)

    def select(a):
        if dim not in a.dims:
            return a
        rng, n = np.random.default_rng(seed), a.sizes[dim]
        mask = rng.random(n) < 0.6
        mask[rng.integers(n)] = True
        start = int(rng.integers(n))
        return [
            lambda: a.isel({dim: slice(start, None)}),
            lambda: a.isel({dim: slice(start, None, int(rng.choice([2, 3, -1, -2])))}),
            lambda: a.isel({dim: rng.integers(0, n, rng.integers(1, n + 3))}),
            lambda: a.isel({dim: mask}),
            lambda: a.isel({dim: start}, drop=True).expand_dims(dim),
            lambda: a.sortby(xr.DataArray(rng.permutation(n), dims=dim)),
            lambda: a.roll({dim: start}),
            lambda: a.chunk({dim: start + 1}) if a.chunks else a,
            lambda: xr.concat([a.isel({dim: slice(start, None)}), a + a, a], dim),
            lambda: _signed(a).shift({dim: 1}),
            lambda: _signed(a).diff(dim) if n > 1 else a,
        ][kind]()

    return select


def expression(rng, depth=3):
    """A function of a Dataset. Selections are made below the steps that combine arrays, too."""
    below = [_selection(rng) for _ in range(rng.integers(2))]
    above = [_selection(rng) for _ in range(rng.integers(3))]

    def tree(depth):
        kind = rng.random()
        if not depth or kind < 0.15:
            name, loaded = str(rng.choice(["u", "u", "v", "n", "land"])), rng.random() < 0.15
            return lambda leaves: leaves(name, loaded)
        if kind < 0.55:
            step, a = UNARY[rng.integers(len(UNARY))], tree(depth - 1)
            return lambda leaves: step(a(leaves))
        step, a, b = BINARY[rng.integers(len(BINARY))], tree(depth - 1), tree(depth - 1)
        return lambda leaves: step(a(leaves), b(leaves))

    body = tree(depth)

    def evaluate(data):
        def leaves(name, loaded):
            array = (dataset() if loaded else data)[name].drop_vars(SIZES, errors="ignore")
            for select in below:
                array = select(array)
            return array

        result = body(leaves).broadcast_like(leaves("u", False))
        for select in above:
            result = select(result)
        return result

    return evaluate
