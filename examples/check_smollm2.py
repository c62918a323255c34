"""Checks in transformers that the folder from fine_tune_smollm2.py has the loss that JAX saw."""

import argparse
import sys
from pathlib import Path

import numpy as np
import torch
from fine_tune_smollm2 import MODEL, download
from transformers import AutoModelForCausalLM, AutoTokenizer


@torch.no_grad()
def score(folder: str | Path, rows: np.ndarray) -> float:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return np.mean([model(part, labels=part).loss for part in torch.tensor(rows).long().chunk(8)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--folder", type=Path, default=Path("runs/smollm2"))
    args = parser.parse_args()
    folders, held_out = (
        (download(args.model), args.folder / "average"),
        np.load(args.folder / "held_out.npz"),
    )
    before, after = (score(folder, held_out["rows"]) for folder in folders)
    print(
        f"In transformers: {before:.4f} before, {after:.4f} after. In JAX: {held_out['loss']:.4f}"
    )
    if not (after < before and abs(after - held_out["loss"]) < 1e-4):
        sys.exit("The folder is not the fine-tuned model.")
    old, new = map(AutoTokenizer.from_pretrained, folders)
    if (old.get_vocab(), old.chat_template) != (new.get_vocab(), new.chat_template):
        sys.exit("The folder has another tokenizer.")


if __name__ == "__main__":
    main()
