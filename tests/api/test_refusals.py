"""Each mistake is refused before work starts, with its cause and the way out."""

import dask
import numpy as np
import pytest
import xarray as xr

import dask_sidr as sidr
from dask_sidr import Cycle, Operator, Repeat, Rolling, Tiles, explain, query
from tests.api.samples import climate, line, refuse_to_compute

DS = climate().chunk()
TAS = DS.tas
LEAP = Cycle("dayofyear", leap="interpolate")


def monthly():
    return query(TAS, time="MS")


BAD_VALUES = {
    "no dimension 'tim' .did you mean 'time'.*'lat', 'lon'": lambda: query(TAS, tim=2),
    "'y' and 'lat' both give a rule": lambda: query(TAS.assign_coords(y=TAS.lat), y=2, lat=2),
    "'area' spans 'lat', 'lon'": lambda: query(TAS.assign_coords(area=TAS.lat * TAS.lon), area=2),
    "'height' is a scalar coordinate": lambda: query(TAS, height=2),
    "'tas' is a data variable.*set_coords": lambda: query(DS, tas=2),
    "did you mean 'boundary'": lambda: query(TAS, time=7, bondary="trim"),
    "length of 'lat' after Repeat.*limit": lambda: query(TAS, lat=Repeat(10**18)),
    "frequency np.timedelta64": lambda: query(TAS, time=np.timedelta64(1, "M")),
    "both in shape and as a keyword": lambda: query(TAS, {"lat": 2}, lat=2),
    "tile size of 'lat' must be at least 1, not 0": lambda: query(TAS, lat=0),
    "whole number, not 2.5": lambda: query(TAS, lat=2.5),
    "past the limit": lambda: query(TAS, lat=10**30, boundary="pad"),
    r"7 does not divide 'time' \(length 90\); pass boundary=": lambda: query(TAS, time=7),
    "stride must be at least 1": lambda: Tiles(2, stride=0),
    "boundary cannot be 'padd' .did you mean 'pad'": lambda: query(TAS, boundary="padd"),
    "'time' by the frequency 'fortnight'.*'MS'": lambda: query(TAS, time="fortnight"),
    r"sidr.Cycle\('month'\)": lambda: query(TAS, time="time.month"),
    "the integer 7": lambda: query(TAS, time="7"),
    "must be positive, not '0D'": lambda: query(TAS, time="0D"),
    "'MS' is months": lambda: query(TAS, time="ms"),
    "frequency 'W'": lambda: query(climate("noleap"), time="W"),
    r"'time' \(length 0\) has none": lambda: query(TAS[:0], time="MS"),
    "window of 7 is longer than 'lon'": lambda: query(TAS, lon=Rolling(7, wrap=True)),
    "Rolling's size must be at least 1": lambda: Rolling(0),
    "Repeat's n must be at least 1": lambda: Repeat(0),
    "labels, past the limit": lambda: query(TAS, lat=Repeat(10**9)).mean(),
    "part cannot be 'week'.*'dayofyear'": lambda: Cycle("week"),
    "must be odd.*3 or 5": lambda: Cycle("month", window=4),
    "'dayofyear' only": lambda: Cycle("month", leap="interpolate"),
    "no meaning for count": lambda: query(TAS, time=LEAP).count(),
    "no meaning for sort": lambda: query(TAS, time=LEAP).agg(s="sort"),
    "no meaning for anomaly": lambda: query(TAS, time=LEAP).anomaly(),
    "memory must be a positive size.*'lots'": lambda: query(TAS, memory="lots"),
    "memory must be a positive size.*'MiB'": lambda: query(TAS, memory="MiB"),
    "keyblocks must be at least 1": lambda: query(TAS, keyblocks=0),
    "between 0 and 1, not 95.*pass 0.95": lambda: monthly().quantile(95),
    "q must be a number, not NaN": lambda: monthly().quantile([0.5, np.nan]),
    "q is empty": lambda: monthly().quantile([]),
    "method cannot be 'r8'": lambda: monthly().quantile(0.5, method="r8"),
    "min_count must be at least 0": lambda: monthly().sum(min_count=-1),
    "increasing edges": lambda: monthly().histogram([2, 1]),
    "agg got no statistic": lambda: monthly().agg(),
    "cannot be 'maen' .did you mean 'mean'": lambda: monthly().agg(a="maen"),
    "two things named 'lat'": lambda: monthly().agg(lat="mean"),
    "'quantile' different": lambda: monthly().agg(a=("quantile", [0]), b=("quantile", [1])),
    "new dimension 'rank'": lambda: query(TAS.rename(lat="rank"), time="MS").sort(),
    "new dimension 'month'": lambda: query(TAS.rename(lat="month"), time=Cycle("month")).sum(),
    "disjoint.*'time' overlap": lambda: query(TAS, time=Rolling(3)).anomaly(),
    "weights.fillna": lambda: monthly().mean(weights=TAS.lat.where(TAS.lat > 0)),
    "label of 'lat'.*0.0": lambda: monthly().mean(weights=TAS.lat[:3]),
    "length 2 along 'lat'": lambda: monthly().mean(weights=xr.DataArray([1, 2], dims="lat")),
    "filter takes no rule": lambda: monthly().filter(above=0),
    "filter got no limit": lambda: query(TAS).filter(),
    "no query behind": lambda: explain(TAS),
}

BAD_TYPES = {
    "DataArray or Dataset, not 'tas.nc'.*sidr.open": lambda: query("tas.nc"),
    "shape must map dimensions": lambda: query(TAS, (2, 2, 2)),
    "None is not a rule for 'lat'": lambda: query(TAS, lat=None),
    "must be one number, not True": lambda: query(TAS, lat=True),
    "needs dates, but 'lat' holds float64": lambda: query(TAS, lat="MS"),
    "needs dates, but 'x' has no coordinate": lambda: query(line([1]), x=Cycle("hour")),
    "center must be True or False": lambda: Rolling(3, "yes"),
    "skipna must be True or False": lambda: monthly().mean(skipna="no"),
    "bins must list the edges": lambda: monthly().histogram(10),
    "missing a required argument: 'q'": lambda: monthly().agg(p="quantile"),
    "agg cannot use p=0.5": lambda: monthly().agg(p=0.5),
    "func must be a function": lambda: monthly().apply("mean"),
    "sizes must map": lambda: monthly().apply(np.sort, sizes=3),
    "use apply": lambda: monthly().reduce(np.mean),
    "numeric dtype": lambda: Operator(np.sum, np.add, np.abs, "text"),
    "weights must be a DataArray": lambda: monthly().mean(weights=[1, 2]),
    "holds strings": lambda: query(line(["a", "b"]), x=2).max(),
    "holds dates, which sum does not take": lambda: query(TAS.time, time=2).sum(),
    "not a Dataset.*'tas'": lambda: query(DS).filter(above=0),
    "above must be one number": lambda: query(TAS).filter(above="3"),
    "query with no operator": lambda: explain(monthly()),
}


@pytest.mark.parametrize("message", BAD_VALUES | BAD_TYPES)
def test_refusal(message):
    kind = ValueError if message in BAD_VALUES else TypeError
    with dask.config.set(scheduler=refuse_to_compute), pytest.raises(kind, match=message) as caught:
        (BAD_VALUES | BAD_TYPES)[message]()
    assert isinstance(caught.value, sidr.SidrError)
    assert "\n" not in str(caught.value)


def test_a_bad_setting_is_named():
    with (
        dask.config.set({"sidr.held-memory": "-1GB"}),
        pytest.raises(ValueError, match="held-memory"),
    ):
        query(TAS)


def test_lazy_weights_with_nan_fail_when_read():
    result = monthly().mean(weights=TAS.lat.where(TAS.lat > 0).chunk())
    with pytest.raises(sidr.SidrError, match="fillna"):
        result.compute()


def test_an_argument_that_an_operator_lacks_is_pythons_own_error():
    with pytest.raises(TypeError, match=r"count\(\) got an unexpected keyword argument 'skipna'"):
        monthly().count(skipna=False)
