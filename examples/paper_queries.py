"""The three queries that motivate SIDR (Buck et al., SC 2013), on generated hourly data."""

import numpy as np
import xarray as xr

import dask_sidr as sidr

time = xr.date_range("2020-01-01", periods=28 * 24, freq="h")
coords = {"time": time, "lat": np.arange(30.0, 50), "lon": np.arange(-120.0, -90)}
rng = np.random.default_rng(0)
swing = rng.uniform(3, 9, (20, 30)) * np.sin(2 * np.pi * time.hour.values / 24)[:, None, None]
temperature = xr.DataArray(15 + swing + rng.normal(size=swing.shape), coords, name="temperature")

# 1. The weekly mean at every place.
weekly = sidr.query(temperature, time="7D").mean()
print("Weekly means:", dict(weekly.sizes))
print(weekly.isel(lat=0, lon=0).to_series().round(2), end="\n\n")

# 2. The places and days where the 24-hour range exceeds a limit. The filter queries a query's
# result, and the two run as one lazy pipeline.
daily_range = sidr.query(temperature, time=24).ptp()
hits = sidr.query(daily_range).filter(above=22).compute()
print(f"{hits.sizes['hit']} of {daily_range.size} daily ranges exceed 22 degrees:")
print(hits.to_dataframe().head().round({"temperature": 2}), end="\n\n")

# 3. Each day's values in order. With lat and lon in the group too, a day is sorted as a whole.
ordered = sidr.query(temperature, time="D", lat=..., lon=...).sort()
print("Sorted per day:", dict(ordered.sizes))
print("The first day's three highest:", ordered[0, -3:].values.round(2))
