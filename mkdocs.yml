site_name: dask-sidr
theme: readthedocs

nav:
  - index.md
  - Using it:
      - guide.md
      - accelerate.md
      - results.md
      - translation.md
      - series.md
      - space.md
      - recipes.md
      - input.md
      - remote.md
      - output.md
      - memory.md
      - steering.md
      - clusters.md
      - failures.md
  - Reference:
      - api.md
      - cli.md
      - speed.md
  - Inside:
      - architecture.md
      - checkpoints.md
      - contributing.md

validation:
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_options:
              warnings: false
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            show_root_heading: true
            show_root_full_path: false
            show_source: false
