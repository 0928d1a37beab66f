"""Steer a running job: one year first, then another, with a pause to look at what is final.

Reads are slowed down, to stand for a large archive. Writes so-far.png.
"""

import time

import dask.array as da
import numpy as np
import xarray as xr

import dask_sidr as sidr


def read(day):
    time.sleep(0.05)
    noise = np.random.default_rng(day[0]).normal(0, 3, (len(day), 30))
    return 285 - 10 * np.cos(2 * np.pi * day[:, None] / 365.25) + noise


days = xr.date_range("2001-01-01", "2020-12-31")
numbers = da.arange(len(days), chunks=100)
data = numbers.map_blocks(read, new_axis=1, chunks=(*numbers.chunks, 30), meta=np.empty((0, 0)))
tas = xr.DataArray(data, {"time": days, "station": np.arange(30)}, name="tas")

hot = sidr.query(tas, time="MS", keyblocks=20).quantile(0.95)
job = sidr.submit(hot, first={"time": "2020"})

for count, block in enumerate(job.as_completed(), start=1):
    first, last = block.data.time.dt.strftime("%Y-%m").values[[0, -1]]
    print(f"{first} to {last} is final: at most {block.data.max():.1f} K")
    if count == 1:
        print("Asking for 2010 next")
        job.prioritize(time="2010")
    if count == 6:
        job.pause()
        print(job.progress())
        job.plot().figure.savefig("so-far.png")
        job.resume()

print(job.progress())
