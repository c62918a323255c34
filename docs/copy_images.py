"""Copies the manual's plots out of the notebooks' stored outputs.

A cell whose metadata has `"image": "parity"` becomes `docs/images/parity.png`.
"""

import base64
from pathlib import Path

import nbformat

DOCS = Path(__file__).parent

for notebook in DOCS.parent.glob("notebooks/*.ipynb"):
    for cell in nbformat.read(notebook, as_version=4).cells:
        if "image" in cell.metadata:
            plot = base64.b64decode(cell.outputs[-1].data["image/png"])
            (DOCS / "images" / f"{cell.metadata.image}.png").write_bytes(plot)
