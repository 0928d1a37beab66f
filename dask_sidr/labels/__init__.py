"""The xarray object around a result's values."""
