site_name: optax_ema
theme:
  name: material
  font: false
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions: [pymdownx.highlight, pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            separate_signature: true
            members_order: __all__
            docstring_options:
              warn_missing_types: false
nav:
  - Getting started: index.md
  - Choosing an average: averages.md
  - Recipes: recipes.md
  - Pitfalls: pitfalls.md
  - Choosing the average after training: posthoc.md
  - Moving from and to PyTorch: pytorch.md
  - TPU and several hosts: distributed.md
  - Numerics and parity: numerics.md
  - Performance: performance.md
  - API reference: api.md
