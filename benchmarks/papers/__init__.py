"""The experiments of the SIDR and DELMA papers, repeated on Dask."""
