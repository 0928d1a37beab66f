"""``python -m benchmarks.trials``: measures steering, elasticity, recovery and the scheduler.

The job is simulated: each read sleeps and logs itself, so that a small machine can stand for many
workers and every read is counted. The query is the mean of tiles that straddle the input's chunks,
and stock xarray runs ``coarsen(...).mean()`` with the same output blocks. Every finished run's
values are checked against NumPy. Only ``decade-series`` reads real stores.

Trials that have a section in docs/speed.md update it.
"""

import sys

from benchmarks.runner import main
from benchmarks.trials import elasticity, kills, overhead, series, steering, watching, width

EXPERIMENTS = {
    "steering": steering.steering,
    "doubling": elasticity.doubling,
    "scaling": elasticity.scaling,
    "stragglers": elasticity.stragglers,
    "adaptive": elasticity.adaptive,
    "worker-kills": kills.worker_kills,
    "resuming": kills.resuming,
    "phase-kills": kills.phase_kills,
    "decade-series": series.decade_series,
    "scheduler": overhead.scheduler,
    "watched": watching.watched,
    "million": width.million,
    "busy": width.busy,
    "all-to-all": width.all_to_all,
    "hosts": width.hosts,
}

if __name__ == "__main__":
    sys.exit(main("trials", EXPERIMENTS))
