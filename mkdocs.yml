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
  - Training:
      - Choosing an average: averages.md
      - Training with the average: training.md
      - Saving memory: memory.md
      - Accumulating, clipping and skipping: whole_step.md
      - Several devices and hosts: distributed.md
      - Changing a run: changing.md
      - Recipes: recipes.md
      - Pitfalls: pitfalls.md
  - After training:
      - Averages from checkpoints: checkpoints.md
      - Choosing the width after training: posthoc.md
  - PyTorch and Hugging Face:
      - Hugging Face models: hugging_face.md
      - Models with other names: other_models.md
      - LoRA: lora.md
      - Moving from and to PyTorch: pytorch.md
  - Reference:
      - Performance: performance.md
      - Numerics: numerics.md
      - API reference: api.md
      - Internals: internals.md
