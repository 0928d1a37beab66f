"""Builds the matrices of `Weights` from grids, weights files and polygons."""
