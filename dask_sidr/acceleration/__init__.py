"""Runs xarray's and xclim's own calls on the engine, where the result is the same."""
