"""Loads the plugin when a scheduler starts: ``dask scheduler --preload dask_sidr.preload``."""

from distributed import Scheduler

from dask_sidr.cluster.scheduler.plugin import SidrPlugin


async def dask_setup(scheduler: Scheduler) -> None:
    """Install the plugin on a scheduler that was started with this module as ``--preload``."""
    await scheduler.register_scheduler_plugin(SidrPlugin(), idempotent=True)
