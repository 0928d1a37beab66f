"""Import these from ``dask_sidr.positions``."""

from dask_sidr.positions import Positions as Positions
from dask_sidr.positions import as_array as as_array
from dask_sidr.positions import as_indexer as as_indexer
from dask_sidr.positions import chunk_runs as chunk_runs
from dask_sidr.positions import chunks_holding as chunks_holding
from dask_sidr.positions import description as description
from dask_sidr.positions import equal as equal
from dask_sidr.positions import located as located
from dask_sidr.positions import normalised as normalised
from dask_sidr.positions import picked as picked
from dask_sidr.positions import shifted as shifted
from dask_sidr.positions import span as span
from dask_sidr.positions import union as union
