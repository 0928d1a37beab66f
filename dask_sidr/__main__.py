"""``python -m dask_sidr``."""

from dask_sidr.cli import main

if __name__ == "__main__":
    main()
