"""``python -m benchmarks.speed``: runs the benchmarks, and updates docs/speed.md."""

import sys

from benchmarks.many_files import many_files
from benchmarks.runner import main
from benchmarks.speed import decade, doors, remote, scale, start, tables, unchanged

EXPERIMENTS = {
    "rows": tables.rows,
    "analyses": tables.analyses,
    "series": tables.series,
    "bootstrap": tables.bootstrap,
    "weights": tables.weights,
    "threads": tables.threads,
    "doors": doors.doors,
    "writing": tables.writing,
    "hot-days": scale.hot_days,
    "unchanged": unchanged.unchanged,
    "remote": remote.remote,
    "many-files": many_files,
    "decade": decade.decade,
    "three-decades": decade.three_decades,
    "tenth": tables.tenth,
    "variants": tables.variants,
    "growth": scale.growth,
    "tight-memory": scale.tight_memory,
    "planning": scale.planning,
    "cold-start": start.cold_start,
}

if __name__ == "__main__":
    sys.exit(main("speed", EXPERIMENTS))
