"""Regenerates every snapshot and picture, and removes those of queries that have gone."""

from graphs import archives
from graphs.queries import REFERENCES
from graphs.snapshots import PLANS, expected_files, write

PLANS.mkdir(exist_ok=True)
for name, reference in REFERENCES.items():
    print(f"{name}: {'changed' if write(name, reference) else 'unchanged'}")
archives.TABLE.write_text("".join(f"{archives.row_of(*case)}\n" for *case, _ in archives.plans()))
for path in PLANS.iterdir():
    if path.suffix in (".txt", ".png") and path.name not in expected_files(REFERENCES):
        path.unlink()
