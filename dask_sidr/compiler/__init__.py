"""From a plan to a lazy, labelled Dask collection."""
