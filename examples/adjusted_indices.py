"""From a Met Office projection to bias-adjusted indices and a picture, in one lazy plan.

Each cell's series is quantile-mapped to a reference over a baseline. Then each 30 years get two
indices: the number of hot years, and the longest run of them. No observations on this grid can be
installed with pip, so a second run of the model stands in for them: put yours in its place.
Writes adjusted-indices.zarr and adjusted-indices.png.
"""

from pathlib import Path

import iris_sample_data
import matplotlib.pyplot as plt
import numpy as np
import xarray as xr

import dask_sidr as sidr

LEVELS = (np.arange(10) + 0.5) / 10


def map_quantiles(series, reference, trained):
    """Add to each value the bias of the model at the same quantile of the baseline."""
    own = np.quantile(trained, LEVELS)
    return series + np.interp(series, own, np.quantile(reference, LEVELS) - own)


def whole(array):
    """Each cell's series. Daily data would be grouped by month, with sidr.Cycle("month")."""
    return sidr.query(array, time=...)


# Annual mean air temperature over North America, 1860 to 2099, in a 360-day calendar.
model, reference = (
    sidr.open(Path(iris_sample_data.path, f"{run}_north_america.nc")).air_temperature
    for run in ("A1B", "E1")
)
base = {"time": slice("1990", "2029")}
reference = reference.sel(base)
adjusted = whole(model).transform(map_quantiles, whole(reference), whole(model.sel(base)))

# A hot year is warmer than nine in ten years of the reference.
limit = whole(reference).quantile(0.9).drop_vars("quantile")
raw, hot = (sidr.query(array > limit, time="30YS") for array in (model, adjusted))
indices = xr.Dataset(
    {"raw_hot_years": raw.sum(), "hot_years": hot.sum(), "longest_run": hot.runs("longest")}
)
print(sidr.explain(indices))
indices = sidr.submit(indices, to="adjusted-indices.zarr", overwrite=True).result().compute()

period = indices.sel(time="2010").squeeze("time")
means = period.mean()
print(
    f"Hot years in 2010-2039: {means.raw_hot_years:.1f} in the raw model, "
    f"{means.hot_years:.1f} after the adjustment."
)

titles = {
    "raw_hot_years": "Hot years, raw",
    "hot_years": "Hot years, adjusted",
    "longest_run": "Longest run of them, adjusted",
}
figure, panels = plt.subplots(1, 3, figsize=(13, 3.6), sharey=True, layout="constrained")
for panel, (name, title) in zip(panels, titles.items(), strict=True):
    mesh = period[name].plot(ax=panel, cmap="YlOrRd", vmin=0, vmax=30, add_colorbar=False)
    panel.set(title=title, xlabel="", ylabel="")
figure.colorbar(mesh, ax=panels, label="years in 2010-2039")
figure.savefig("adjusted-indices.png")
