"""``python -m benchmarks.trials``: runs the trials, and updates docs/trials.md."""

import sys

from benchmarks.runner import main
from benchmarks.trials import elasticity, kills, overhead, steering, watching

EXPERIMENTS = {
    "steering": steering.steering,
    "doubling": elasticity.doubling,
    "scaling": elasticity.scaling,
    "stragglers": elasticity.stragglers,
    "adaptive": elasticity.adaptive,
    "worker-kills": kills.worker_kills,
    "resuming": kills.resuming,
    "phase-kills": kills.phase_kills,
    "scheduler": overhead.scheduler,
    "watched": watching.watched,
}

if __name__ == "__main__":
    sys.exit(main("trials", EXPERIMENTS))
