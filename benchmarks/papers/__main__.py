"""``python -m benchmarks.papers``: repeats the experiments of the two papers, and prints them.

The papers are Buck et al., *SIDR: Structure-Aware Intelligent Data Routing in Hadoop*, and Fadika
and Govindaraju, *DELMA: Dynamically ELastic MApReduce Framework for CPU-Intensive Applications*.
They ran on 16 to 32 nodes, so only proportions can be compared with theirs, and not seconds.

Three engines run on the same kind of cluster, and their values are compared before a time counts:
``sidr.submit``; xarray's ``coarsen`` with chunks aligned by hand; and the barrier baseline, a model
of Hadoop in which every reduce waits for every map and keys go to reducers by modulo.

Each result says how it was obtained. *Real* runs read and write files. *Simulated* runs have reads
that sleep, so they show scheduling and nothing of disks or networks. *Counted* results come from
plans at the paper's full size. *Work done* is the share of all task time that had been spent when
the first block reached the client. The *ideal* is the reads' time, spread evenly over the workers.
"""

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
