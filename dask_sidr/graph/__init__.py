"""Turns queries into Dask graphs.

``arrays`` records each query as a `Reduction`, and ``lowering.lower`` decides how the reductions
that are computed together will run.
"""
