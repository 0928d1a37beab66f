"""Trials of steering, elasticity, recovery and scheduling cost, beside stock xarray on Dask."""
