"""Moves a distilgpt2 run (82M parameters, tied embeddings) from PyTorch to NNX and back.

An unbroken PyTorch run supplies the gradients, and is the reference at the end. Last, the average
that JAX holds is exported as a Hugging Face folder. It downloads distilbert/distilgpt2 from Hugging
Face, and needs the `real-size` extra and 10 GB of memory.
"""

import pydoc_data.topics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from ema_pytorch import EMA
from flax import nnx
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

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


def flax_mirror(module: torch.nn.Module) -> nnx.Module:
    """A Flax model's Variables under the torch model's names, as a port of it would have them."""
    rngs = nnx.Rngs(0)
    if isinstance(module, torch.nn.Embedding):
        return nnx.Embed(*module.weight.shape, rngs=rngs)
    if isinstance(module, torch.nn.LayerNorm):
        return nnx.LayerNorm(*module.weight.shape, epsilon=module.eps, rngs=rngs)
    if isinstance(module, Conv1D):
        return nnx.Linear(*module.weight.shape, rngs=rngs)
    if isinstance(module, torch.nn.ModuleList):
        return nnx.List(map(flax_mirror, module))
    return nnx.Dict({name: flax_mirror(child) for name, child in module.named_children()})


def logits_in_jax(model: Any, tokens: np.ndarray, heads: int) -> jax.Array:
    """GPT-2's forward pass, through the layers of `flax_mirror`."""
    x = model.wte(tokens) + model.wpe(np.arange(tokens.shape[1]))
    for block in model.h:
        qkv = jnp.split(block.attn.c_attn(block.ln_1(x)), 3, axis=-1)
        q, k, v = (each.reshape(*tokens.shape, heads, -1) for each in qkv)
        attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x += block.attn.c_proj(attended.reshape(x.shape))
        x += block.mlp.c_proj(nnx.gelu(block.mlp.c_fc(block.ln_2(x))))
    return model.wte.attend(model.ln_f(x))


def export(model: nnx.Module, average: nnx.State, convert: Callable[..., Any], text: str) -> None:
    """Writes the average as a folder, from which transformers must give the logits of JAX."""
    like = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    with tempfile.TemporaryDirectory() as scratch:
        folder, start = f"{scratch}/average", time.perf_counter()
        oe.pytorch.save_like(folder, average, like=like, convert=convert)
        print(f"save_like took {time.perf_counter() - start:.1f} s")
        exported = AutoModelForCausalLM.from_pretrained(folder)
        tokens = np.array([AutoTokenizer.from_pretrained(folder)(text).input_ids])
        logits = exported(torch.tensor(tokens)).logits.numpy(force=True)

    def distance(params: nnx.State) -> float:
        ours = logits_in_jax(nnx.merge(nnx.graphdef(model), params), tokens, exported.config.n_head)
        return float(np.linalg.norm(ours - logits) / np.linalg.norm(logits))

    error, to_live = distance(average), distance(nnx.state(model))
    print(f"logits: {error:.1e} from the average's in JAX, {to_live:.1e} from the live weights'")
    if not error < 1e-5:
        sys.exit("That is over 1e-5.")


def main() -> None:
    unbroken, before = TorchRun.start(), TorchRun.start()
    names = [name for name, _ in unbroken.model.named_parameters()]
    text = pydoc_data.topics.topics["specialnames"]  # Prose that comes with Python.
    length = 3 * STEPS_PER_LEG * 2 * 32
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, max_length=length, truncation=True)
    batches = iter(torch.tensor(tokens.input_ids).reshape(-1, 2, 32))

    weights = before.model.state_dict()
    model = flax_mirror(before.model.transformer)
    convert = oe.pytorch.by_name(nnx.state(model), rename={"transformer": ""})
    to_torch = oe.pytorch.inverse(convert, weights)

    def next_gradients() -> dict[str, torch.Tensor]:
        batch = next(batches)
        loss = unbroken.model(batch, labels=batch).loss
        grads = dict(
            zip(names, torch.autograd.grad(loss, list(unbroken.model.parameters())), strict=True)
        )
        unbroken.step(grads)
        print(f"loss {loss.item():.3f}", flush=True)
        return grads

    print("In PyTorch:")
    for _ in range(STEPS_PER_LEG):
        before.step(next_gradients())

    print("In NNX:")
    nnx.update(model, convert(weights))
    nadamw = oe.nadamw(RATE, weight_decay=WEIGHT_DECAY, mask=oe.weight_decay_mask)
    tx = optax.chain(nadamw, oe.presets.ema_pytorch(**AVERAGE))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    state = oe.pytorch.load_nadam(
        optimizer.opt_state, before.optimizer.state_dict(), convert=convert
    )
    optimizer.opt_state = oe.pytorch.load_ema(state, before.average.state_dict(), convert=convert)
    del before, state, weights
    for _ in range(STEPS_PER_LEG):
        optimizer.update(model, convert(next_gradients()))

    print("In PyTorch again:")
    after, state = TorchRun.start(), optimizer.opt_state
    after.optimizer.load_state_dict(
        oe.pytorch.export_nadam(state, after.optimizer.state_dict(), convert=to_torch)
    )
    after.average.load_state_dict(
        oe.pytorch.export_ema(state, after.average.state_dict(), convert=to_torch)
    )
    live = {name: torch.tensor(x) for name, x in to_torch(nnx.state(model)).items()}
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

    export(model, oe.ema_params(state, nnx.state(model)), convert, text[:500])


if __name__ == "__main__":
    main()
