"""Moves a distilgpt2 run (82M parameters, tied embeddings) from PyTorch to NNX and back.

An unbroken PyTorch run supplies the gradients, and is the reference at the end. It downloads
distilbert/distilgpt2 from Hugging Face, and needs the `real-size` extra and 10 GB of memory.
"""

import pydoc_data.topics
import sys
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
import torch
from ema_pytorch import EMA
from flax import nnx
from transformers import AutoModelForCausalLM, AutoTokenizer

import optax_ema as oe

MODEL, STEPS_PER_LEG, RATE, WEIGHT_DECAY = "distilbert/distilgpt2", 6, 1e-4, 0.1
AVERAGE = {"update_after_step": 2, "update_every": 2}
TIED = "lm_head.weight"  # Another name of transformer.wte.weight.


class TorchRun(NamedTuple):
    model: Any
    optimizer: torch.optim.NAdam
    average: EMA

    @classmethod
    def start(cls) -> "TorchRun":
        model = AutoModelForCausalLM.from_pretrained(MODEL)
        matrices = [(name, p) for name, p in model.named_parameters() if p.ndim > 1]
        vectors = [(name, p) for name, p in model.named_parameters() if p.ndim == 1]
        groups = [{"params": matrices, "weight_decay": WEIGHT_DECAY}, {"params": vectors}]
        optimizer = torch.optim.NAdam(groups, RATE, decoupled_weight_decay=True)
        return cls(model, optimizer, EMA(model, **AVERAGE))

    def step(self, grads: dict[str, torch.Tensor]) -> None:
        for name, param in self.model.named_parameters():
            param.grad = grads[name]
        self.optimizer.step()
        self.average.update()


def to_jax(arrays: dict[str, Any]) -> dict[str, Any]:
    """GPT-2 keeps its matrices as Flax does, so only the names change."""
    return {
        name.replace(".", "_"): jnp.array(np.asarray(x))
        for name, x in arrays.items()
        if name != TIED
    }


def main() -> None:
    unbroken, before = TorchRun.start(), TorchRun.start()
    names = [name for name, _ in unbroken.model.named_parameters()]
    text = pydoc_data.topics.topics["specialnames"]  # Prose that comes with Python.
    length = 3 * STEPS_PER_LEG * 2 * 32
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, max_length=length, truncation=True)
    batches = iter(torch.tensor(tokens.input_ids).reshape(-1, 2, 32))

    def to_torch(tree: Any) -> dict[str, Any]:
        return {name: tree[name.replace(".", "_")][...] for name in names}

    def next_gradients() -> dict[str, torch.Tensor]:
        batch = next(batches)
        loss = unbroken.model(batch, labels=batch).loss
        grads = dict(
            zip(names, torch.autograd.grad(loss, list(unbroken.model.parameters())), strict=True)
        )
        unbroken.step(grads)
        print(f"loss {loss.item():.3f}", flush=True)
        return grads

    def as_module(arrays: dict[str, Any]) -> nnx.Dict:
        return nnx.Dict({name: nnx.Param(x) for name, x in to_jax(arrays).items()})

    print("In PyTorch:")
    for _ in range(STEPS_PER_LEG):
        before.step(next_gradients())

    print("In NNX:")
    model = as_module(before.model.state_dict())
    nadamw = oe.nadamw(RATE, weight_decay=WEIGHT_DECAY, mask=oe.weight_decay_mask)
    tx = optax.chain(nadamw, oe.presets.ema_pytorch(**AVERAGE))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    state = oe.pytorch.load_nadam(
        optimizer.opt_state, before.optimizer.state_dict(), convert=to_jax
    )
    optimizer.opt_state = oe.pytorch.load_ema(state, before.average.state_dict(), convert=to_jax)
    del before, state
    for _ in range(STEPS_PER_LEG):
        optimizer.update(model, as_module(next_gradients()))

    print("In PyTorch again:")
    after, state = TorchRun.start(), optimizer.opt_state
    after.optimizer.load_state_dict(
        oe.pytorch.export_nadam(state, after.optimizer.state_dict(), convert=to_torch)
    )
    after.average.load_state_dict(
        oe.pytorch.export_ema(state, after.average.state_dict(), convert=to_torch)
    )
    live = {name: torch.tensor(np.asarray(x)) for name, x in to_torch(nnx.state(model)).items()}
    after.model.load_state_dict(live | {TIED: live["transformer.wte.weight"]})
    for _ in range(STEPS_PER_LEG):
        after.step(next_gradients())

    for what, ours, theirs in [
        ("weights", after.model, unbroken.model),
        ("average", after.average.ema_model, unbroken.average.ema_model),
    ]:
        pairs = zip(ours.state_dict().values(), theirs.state_dict().values(), strict=True)
        error = max(float((a - b).norm() / b.norm()) for a, b in pairs)
        print(f"{what}: the largest relative L2 error of a tensor is {error:.1e}")
        if not error < 1e-5:
            sys.exit("That is over 1e-5.")


if __name__ == "__main__":
    main()
