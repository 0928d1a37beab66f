"""A heat-wave study from end to end, on generated hourly temperatures that warm over time.

Hourly values become daily maxima. A base period gives each day of the year its 90th percentile,
over a 5-day window. The days above it are counted for each year: the index TX90p, in days.
The base period's own years are bootstrapped, so that no false step appears where it ends.
All of it is one lazy plan, whose memory does not grow with the record.
Writes hourly.nc, hot-days.zarr and hot-days.png.
"""

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr

import dask_sidr as sidr


def generate(path):
    """Thirty years of seasons, days, weather, and a trend that grows northwards."""
    time = xr.date_range("1991-01-01", "2020-12-31T23", freq="h")
    coords = {"time": time, "lat": np.linspace(40, 55, 4), "lon": np.linspace(0, 25, 6)}
    weather = xr.DataArray(np.random.default_rng(0).normal(0, 2, (time.size, 4, 6)), coords)
    dates = weather.time.dt
    season = -10 * np.cos(2 * np.pi * dates.dayofyear / 365.25)
    day = -4 * np.cos(2 * np.pi * (dates.hour - 3) / 24)
    trend = 0.001 * (dates.year - 1991) * weather.lat
    tas = (weather + 12 + season + day + trend).astype("f4").assign_attrs(units="degC")
    tas.rename("tas").to_netcdf(path)


generate("hourly.nc")
tasmax = sidr.query(sidr.open("hourly.nc").tas, time="D").max()

# These two settings make it xclim's percentile_doy.
days = sidr.Cycle("dayofyear", window=5, leap="interpolate")
base = {"time": slice("1991", "2005")}
hot = sidr.query(tasmax, time=days).exceeds(0.9, base, method="median_unbiased")
hot_days = sidr.query(hot.rename("hot_days"), time="YS").sum().assign_attrs(units="1")
print(sidr.explain(hot_days))
hot_days = sidr.submit(hot_days, to="hot-days.zarr", overwrite=True).result().compute()

yearly = hot_days.mean(["lat", "lon"])
print(f"Hot days a year: {yearly[:15].mean():.0f} in the base period, {yearly[-1]:.0f} in 2020")

figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
left.bar(yearly.time.dt.year, yearly, color="firebrick")
left.axhline(36.5, color="black", linestyle="--", label="a tenth of the year")
left.set(ylabel="days", title="Days above the 90th percentile of 1991-2005")
left.legend()
hot_days[-10:].mean("time").plot(ax=right, cmap="YlOrRd", cbar_kwargs={"label": "days a year"})
right.set_title("2011-2020")
figure.savefig("hot-days.png")
