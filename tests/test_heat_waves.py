"""The recipe for marine heat waves, against the definition of Hobday et al. (2016) in loops."""

import re

import dask
import numpy as np
import pandas as pd

from tests.test_docs import BLOCK, ROOT


def hobdays(series, in_baseline):
    """Five or more days above the smoothed 90th percentile, joined over gaps of up to two."""
    days = np.array([pd.Timestamp(2000, t.month, t.day).day_of_year - 1 for t in series.index])
    values, base = series.to_numpy(), series[in_baseline].to_numpy()
    pools = [
        np.concatenate(
            [base[max(i - 5, 0) : i + 6] for i in np.flatnonzero(days[in_baseline] == d)]
        )
        for d in range(366)
    ]
    raw = np.array([(pool.mean(), np.percentile(pool, 90)) for pool in pools])
    smooth = np.array([raw[np.arange(d - 15, d + 16) % 366].mean(axis=0) for d in range(366)])
    normal, threshold = smooth[days].T
    text, waves = "".join("x" if hot else "." for hot in values > threshold), []
    for run in re.finditer("x{5,}", text):
        if waves and run.start() - waves[-1][1] <= 2:
            waves[-1][1] = run.end()
        else:
            waves.append(list(run.span()))
    for start, stop in waves:
        heat, dates = (values - normal)[start:stop], series.index[start:stop]
        has_gap = "." in text[start:stop]
        yield dates[0], dates[-1], stop - start, heat.mean(), heat.max(), heat.sum(), has_gap


def test_marine_heat_waves_are_hobdays():
    text, page = (ROOT / "docs" / "recipes.md").read_text(encoding="utf-8"), {}
    with dask.config.set(scheduler="sync"):
        for section in text, text.partition("## Marine heat waves")[2]:
            exec(BLOCK.search(section)[2], page)
    sst, found = page["sst"], page["waves"].to_dataframe()
    in_baseline = (sst.time.dt.year <= 2000).values
    rows = [
        (lat, lon, *wave)
        for lat in sst.lat.values
        for lon in sst.lon.values
        for wave in hobdays(sst.sel(lat=lat, lon=lon).to_series(), in_baseline)
    ]
    columns = ["lat", "lon", "start", "end", "length", "mean", "max", "sum"]
    expected = pd.DataFrame(rows, columns=[*columns, "has_gap"])
    assert len(expected) > 50 and expected.has_gap.any()
    found = found[columns].reset_index(drop=True)
    pd.testing.assert_frame_equal(found, expected[columns], check_dtype=False, rtol=1e-9)
