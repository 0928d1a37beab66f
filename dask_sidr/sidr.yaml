# The settings of dask-sidr, with their defaults. Change them like any other Dask setting: with
# dask.config.set({"sidr.retries": 3}), in ~/.config/dask/sidr.yaml, or with DASK_SIDR__RETRIES=3.
sidr:
  # The most intermediate data that is alive at once, such as "8GiB". null means a share of the
  # workers' memory, or four times a query's `memory` if that is given.
  held-memory: null

  # A folder or fsspec URL that all workers share, for intermediate data that memory cannot hold.
  # null means Dask's temporary directory if all workers are on this host; false turns it off.
  scratch: null

  # How often a request for remote data is repeated after a fault that may pass.
  retries: 8

  # How long Job.pause() waits for running tasks before it returns with a warning.
  pause-timeout: 30s

  # How long a worker may be silent before others redo its work. The scheduler reads this.
  silence-timeout: 8s

  # How long a retiring worker may take to finish its tasks and hand over its data. The scheduler
  # reads this.
  drain-timeout: 60s

  # How long all workers may stay paused for lack of memory, with no task running, before their
  # jobs fail. The scheduler reads this.
  paused-timeout: 30s
