"""Lets stages that read the same stored data do so in the same map tasks.

Such stages get common splits, which are the boxes of input that map tasks read. Their keyblocks
stay as they are, so nothing downstream changes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from toolz import groupby

from dask_sidr.graph.common_splits import common_splits
from dask_sidr.graph.stage import Maps, Stage, Wanted


def shared_maps(stages: Sequence[Stage], wanted: Wanted) -> Iterator[Maps]:
    """Yield the sets of map tasks for passes that do not need each other's results.

    Passes that read the same stored data get common tasks if they fit in them together. If they do
    not, fewer are tried together. ``wanted`` has the chunks that are needed of some results.
    """
    for group in _connected(stages):
        if len(group) == 1:
            yield Maps(group)
        elif maps := common_splits(group, wanted) or common_splits(_sending_values(group), wanted):
            yield maps
        else:
            # Those that cut their input alike are the likeliest to go together.
            alike = groupby(lambda stage: (stage.plan.in_shape, stage.plan.strategy), group)
            halves = group[: len(group) // 2], group[len(group) // 2 :]
            for part in alike.values() if len(alike) > 1 else halves:
                yield from shared_maps(part, wanted)


def _connected(stages: Sequence[Stage]) -> list[list[Stage]]:
    """Partition passes into sets that read the same stored arrays, directly or through a chain."""
    groups: list[list[Stage]] = []
    for stage in stages:
        linked = [g for g in groups if any(stage.stored_tokens & s.stored_tokens for s in g)]
        groups = [group for group in groups if group not in linked]
        groups.append([*(member for group in linked for member in group), stage])
    return groups


def _sending_values(stages: Sequence[Stage]) -> list[Stage]:
    """Return the passes, with each quantile that keeps its groups' extremes set to send all values.

    Keeping the largest or smallest values takes much memory, which may leave no room in a shared
    map task for the other passes. If no pass does so, the list is empty.
    """
    keeps_ends = [bool(s.plan.needs.fold_seconds_per_byte) and not s.plan.raw for s in stages]
    changed = [
        replace(stage, plan=replace(stage.plan, raw=True)) if keeps else stage
        for stage, keeps in zip(stages, keeps_ends, strict=True)
    ]
    return changed if any(keeps_ends) else []
