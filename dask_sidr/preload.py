"""Loads the plugin when a scheduler starts: ``dask scheduler --preload dask_sidr.preload``."""

from distributed import Scheduler

from dask_sidr.cluster.scheduler.plugin import SidrPlugin


async def dask_setup(scheduler: Scheduler) -> None:
    """Install this package's scheduler plugin. Dask calls this for ``--preload`` of this module."""
    await scheduler.register_scheduler_plugin(SidrPlugin(), idempotent=True)
