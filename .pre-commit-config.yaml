# The checks of `make lint`, with the tools that it installs into .venv, so that the versions agree.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types: [python]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^(dask_sidr/|pyproject\.toml$)
        pass_filenames: false
      - id: import-rules
        name: the direction of imports
        entry: .venv/bin/lint-imports
        language: system
        files: ^(dask_sidr/|pyproject\.toml$)
        pass_filenames: false
