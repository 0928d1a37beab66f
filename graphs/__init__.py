"""Reference queries and snapshots of their plans. ``python -m graphs`` regenerates them."""
