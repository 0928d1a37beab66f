"""Weights against CDO and NCO themselves, and the files that they and xESMF write."""

import shutil
import subprocess

import numpy as np
import pytest
import xarray as xr

import dask_sidr as sidr
from tests.space.samples import globe, grid, matrix_of, mean

ICE = "sic_SImon_CCCma-CanESM5_ssp245_r13i1p2f1_2020.nc"
SST = "20170605120000-UKMO-L4_GHRSST-SSTfnd-OSTIAanom-GLOB-v02.0-fv02.0.nc"


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ds = globe(10).sortby("lat", ascending=False)
    unfilled = {name: {"_FillValue": None} for name in ds.variables}  # NCO cannot use NaN.
    ds.to_netcdf("source.nc", encoding=unfilled)
    globe(18, west=-180).to_netcdf("target.nc", encoding=unfilled)
    return ds


def run(program, *args):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")
    subprocess.run([program, *map(str, args)], check=True, stdin=subprocess.DEVNULL)


def by_cdo(operator, *args):
    run("cdo", "-b", "F64", operator, *args, "out.nc")
    return xr.load_dataset("out.nc", decode_times=False)


@pytest.mark.parametrize(("short", "method"), [("con", "conservative"), ("bil", "bilinear")])
def test_cdo_gives_the_same_values_and_its_file_does_too(source, short, method):
    theirs = by_cdo(f"remap{short},target.nc", "source.nc")
    run("cdo", f"gen{short},target.nc", "source.nc", "map.nc")
    own = sidr.Weights.open("map.nc", source)
    for weights in own, sidr.Weights.regrid(source, theirs, method):
        np.testing.assert_allclose(mean(weights, source.v), theirs.v, rtol=1e-9)
    np.testing.assert_array_equal(own.to.lat, theirs.lat)
    np.testing.assert_array_equal(own.to.lon, theirs.lon)
    for other in globe(10), globe(10, west=-180), globe(5):
        with pytest.raises(sidr.SidrError, match=r"another grid.*source"):
            sidr.Weights.open("map.nc", other)
    with pytest.raises(sidr.SidrError, match=r"another grid.*target"):
        sidr.Weights.open("map.nc", source, globe(18))


@pytest.mark.parametrize("operator", ["genbic", "genlaf"])
def test_methods_that_are_no_weighted_means_are_refused(source, operator):
    run("cdo", f"{operator},target.nc", "source.nc", "map.nc")
    with pytest.raises(sidr.SidrError, match="no weighted mean"):
        sidr.Weights.open("map.nc", source)


@pytest.mark.slow
def test_a_file_of_nco(source):
    # On several threads, NCO sometimes writes a map that it then refuses.
    run("ncremap", "-t", 1, "-a", "nco", "-d", "target.nc", "-m", "map.nc", "source.nc", "out.nc")
    found = mean(sidr.Weights.open("map.nc", source), source.v)
    np.testing.assert_allclose(found, xr.load_dataset("out.nc").v, rtol=1e-9)


def test_a_file_without_grids_as_xesmf_writes(source):
    target = (
        grid([-40.0, 22, 61, np.nan], [10.0, 100, 333]).stack(n=["lat", "lon"]).reset_index("n")
    )
    weights = sidr.Weights.regrid(source, target, "bilinear")
    links = matrix_of(weights).tocoo()
    columns = {"S": [*links.data, np.nan], "row": [*links.row + 1, 12], "col": [*links.col + 1, 1]}
    xr.Dataset({name: ("n_s", values) for name, values in columns.items()}).to_netcdf("map.nc")
    found = mean(sidr.Weights.open("map.nc", source, target), source.v)
    np.testing.assert_array_equal(found, mean(weights, source.v))
    for other in globe(10), globe(5), globe(30):
        with pytest.raises(sidr.SidrError, match="other grid"):
            sidr.Weights.open("map.nc", other, target)
    with pytest.raises(sidr.SidrError, match="does not describe its target"):
        sidr.Weights.open("map.nc", source)
    with pytest.raises(sidr.SidrError, match="neither S, row and col"):
        sidr.Weights.open("source.nc", source)


def test_a_file_without_grids_may_lead_from_a_small_region_to_large_cells():
    region, target = grid(np.arange(20.0, 60), np.arange(200.0, 260)), globe(18)
    links = matrix_of(sidr.Weights.regrid(region, target)).tocoo()
    columns = {"S": links.data, "row": links.row + 1, "col": links.col + 1}
    xr.Dataset({name: ("n_s", values) for name, values in columns.items()}).to_netcdf("map.nc")
    assert (matrix_of(sidr.Weights.open("map.nc", region, target)) != links).nnz == 0


@pytest.mark.slow
@pytest.mark.parametrize(("short", "method"), [("con", "conservative"), ("bil", "bilinear")])
@pytest.mark.parametrize(
    ("file", "name"), [(SST, "analysed_sst"), ("SMALL_total_column_co2.nc", "tcco2")]
)
def test_real_files_agree_with_cdo(data_dir, file, name, short, method):
    theirs = by_cdo(f"remap{short},r100x50", "-seltimestep,1", f"-selname,{name}", data_dir / file)
    ds = sidr.open(data_dir / file).isel(time=[0])
    # CDO's bilinear value is missing if any of its four cells is.
    weights = sidr.Weights.regrid(ds, theirs, method, min_valid=float(short == "bil"))
    ours = sidr.query(ds[name], weights).mean().compute(scheduler="sync")
    np.testing.assert_allclose(ours, theirs[name], rtol=1e-6)


@pytest.mark.slow
def test_a_real_curvilinear_file_agrees_with_cdo(data_dir):
    theirs = by_cdo("remapcon,r100x50", "-selname,siconc", data_dir / ICE)
    run("cdo", "gencon,r100x50", "-selname,siconc", data_dir / ICE, "map.nc")
    ds = sidr.open(data_dir / ICE)
    ours = sidr.query(ds.siconc, sidr.Weights.open("map.nc", ds)).mean().compute(scheduler="sync")
    np.testing.assert_allclose(ours, theirs.siconc, rtol=1e-6, atol=1e-12)
