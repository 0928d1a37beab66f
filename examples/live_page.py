"""Watch a job fill in, in a browser, and click where you want it to go next.

The data is the Met Office's HadCM3 projection for North America under scenario A1B, from the
iris-sample-data package. Reads are slowed down, to stand for a large archive.
"""

import sys
import time
import webbrowser
from pathlib import Path

import iris_sample_data
import xarray as xr

import dask_sidr as sidr

WATCHED = sys.stdout.isatty()


def slowly(chunk):
    time.sleep(1 if WATCHED else 0.01)
    return chunk


path = Path(iris_sample_data.path, "A1B_north_america.nc")
air = xr.load_dataset(path).air_temperature.chunk(latitude=4, longitude=4)
air = air.copy(data=air.data.map_blocks(slowly, meta=air.data))

hot = sidr.query(air, time=..., keyblocks=130).quantile(0.95)
job = sidr.submit(hot)
print(f"The job's page is at {job.url}")
if WATCHED:
    webbrowser.open(job.url)
print(job.result())
if WATCHED:
    input("Press Enter to end, which also ends the page. ")
