"""``python -m benchmarks.papers``: runs the experiments, and updates docs/papers.md."""

import sys

from benchmarks.papers import delma, early, output, partitions
from benchmarks.runner import main

EXPERIMENTS = {
    "query-1": early.query_1,
    "query-2": early.query_2,
    "keyblocks": early.keyblocks,
    "first-result": early.first_result,
    "variance": early.variance,
    "skew": partitions.skew,
    "output": output.output,
    "connections": partitions.connections,
    "partitioning": partitions.partitioning,
    "doubling": delma.doubling,
    "additions": delma.additions,
    "reconfiguration": delma.reconfiguration,
    "removal": delma.removal,
    "replacement": delma.replacement,
    "churn": delma.churn,
}

if __name__ == "__main__":
    sys.exit(main("papers", EXPERIMENTS))
