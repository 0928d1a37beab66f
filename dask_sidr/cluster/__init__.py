"""Jobs on a Dask cluster: the handle, the policy and the scheduler plugin."""
