site_name: optax_ema
theme:
  name: material
  font: false
exclude_docs: |
  *.py
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions: [pymdownx.highlight, pymdownx.superfences]
nav:
  - Getting started: index.md
  - Choosing an average: averages.md
  - Training with the average: training.md
  - Changing a run: changing.md
  - Saving memory: memory.md
  - Shipping the average: shipping.md
  - Averages from checkpoints: checkpoints.md
  - Choosing the width after training: posthoc.md
  - Moving from and to PyTorch: pytorch.md
  - Several devices and hosts: distributed.md
  - Recipes: recipes.md
  - Pitfalls: pitfalls.md
  - Numerics: numerics.md
  - Performance: performance.md
  - API reference: api.md
