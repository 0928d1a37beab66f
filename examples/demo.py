"""How much warmer the hottest years get: a real query on a Met Office climate projection.

Prints the plan, and writes the result and a picture of it to demo-output/.
"""

from pathlib import Path

import iris_sample_data
import matplotlib.pyplot as plt

import dask_sidr as sidr

folder = Path("demo-output")

# Annual mean air temperature over North America, 1860 to 2099, in a 360-day calendar.
ds = sidr.open(Path(iris_sample_data.path, "A1B_north_america.nc"))

# The exact 90th percentile of each 30 years, in each cell. Nothing is read yet.
hot = sidr.query(ds.air_temperature, time="30YS").quantile(0.9)
print(sidr.explain(hot))

job = sidr.submit(hot, to=folder / "hot.zarr", overwrite=True)
hot = job.result().compute()

warming = (hot - hot.isel(time=0, drop=True)).isel(time=slice(2, None))
warming = warming.assign_coords(
    time=[f"{year}-{year + 29}" for year in warming.time.dt.year.values]
)
panels = warming.plot(
    col="time",
    col_wrap=3,
    cmap="YlOrRd",
    vmin=0,
    cbar_kwargs={"label": "90th percentile, above that of 1860-1889 (K)"},
)
panels.set_titles("{value}")
plt.savefig(folder / "hot.png", dpi=100)

last = warming.isel(time=-1)
print(f"\nHot years of {last.time.item()} are {last.min():.1f} to {last.max():.1f} K warmer.")
print(f"Wrote {folder / 'hot.zarr'} and {folder / 'hot.png'}")
