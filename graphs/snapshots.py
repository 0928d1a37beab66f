"""Turns a reference query into the text and the picture that are kept beside it."""

from pathlib import Path
from unittest import mock

import dask
from matplotlib import pyplot

import dask_sidr as sidr

PLANS = Path(__file__).parent / "plans"


def plan_of(reference):
    # The user's own Dask settings and the size of the machine must not reach a snapshot.
    no_cluster = mock.patch("dask_sidr.cluster.client.size.machine_size", return_value=(0, 0))
    with (
        dask.config.set(sidr={"scratch": "memory://"}),
        no_cluster,
        reference.grid.opened() as array,
    ):
        return sidr.explain(reference.query(array))


def text_of(reference, plan):
    parts = [f"{reference.title}\nInput: {reference.grid}", str(plan)]
    if reference.small:
        parts += map(_dependencies, reference.grid.sizes, plan._costliest.links)
    return "\n\n".join(parts) + "\n"


def _dependencies(dim, links):
    lines = [f"Along {dim}, each keyblock and the splits that it needs:"]
    for block in range(len(links.block_edges) - 1):
        splits = " ".join(_span(links.split_edges, split) for split in links.splits_of(block))
        lines.append(f"  {_span(links.block_edges, block):<12} <- {splits}")
    return "\n".join(lines)


def _span(edges, number):
    return f"{edges[number]}:{edges[number + 1]}"


def write(name, reference):
    """Write the snapshot, and say whether it changed."""
    plan, path = plan_of(reference), PLANS / f"{name}.txt"
    text, picture = text_of(reference, plan), path.with_suffix(".png")
    changed = not path.exists() or path.read_text() != text
    path.write_text(text)
    if reference.small:
        figure = plan.plot()
        # Pixels vary with fonts and versions, so a picture carries the text that it was drawn from.
        figure.savefig(picture, dpi=70, metadata={"Description": text})
        pyplot.close(figure)
    return changed


def expected_files(references):
    pictures = {f"{name}.png" for name, reference in references.items() if reference.small}
    return {"archives.txt"} | pictures | {f"{name}.txt" for name in references}
