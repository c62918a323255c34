"""Six families go from transformers into NNX, take a step, and go back."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
import transformers
from flax import nnx
from llama import Layer, Llama, config_in, linears
from move_distilgpt2 import flax_mirror, logits_in_jax

import optax_ema as oe
from optax_ema.pytorch import by_name, load_weights, save_like
from tests.helpers import refused, relative_error
from tests.parity.test_hugging_face import TOKENS, loaded

pytestmark = pytest.mark.usefixtures("standard_promotion")

IMAGES = np.random.default_rng(0).normal(size=(4, 3, 16, 16)).astype(np.float32)
SIZES = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "pad_token_id": 0, "eos_token_id": 1}


class GemmaLayer(Layer):
    def feed_forward(self, h):
        return self.mlp.down_proj(nnx.gelu(self.mlp.gate_proj(h)) * self.mlp.up_proj(h))


class Gemma(Llama):
    def __init__(self, config, rngs):
        super().__init__(config, rngs, GemmaLayer)

    def embedded(self, tokens):
        return super().embedded(tokens) * SIZES["hidden_size"] ** 0.5


class MixtralLayer(Layer):
    def __init__(self, config, rngs):
        super().__init__(config, rngs)
        count, wide = (
            config["num_local_experts"],
            (SIZES["hidden_size"], SIZES["intermediate_size"]),
        )
        experts = nnx.vmap(lambda key: linears(nnx.Rngs(key), gate=wide, up=wide, down=wide[::-1]))
        gate = nnx.Linear(wide[0], count, use_bias=False, rngs=rngs)
        self.mlp = nnx.Dict(gate=gate, experts=experts(jax.random.split(rngs(), count)))

    def feed_forward(self, h):
        scores = self.mlp.gate(h)
        shares = nnx.softmax(scores, where=scores >= jnp.sort(scores)[..., -2:-1])
        each = nnx.vmap(lambda e: e.down_proj(nnx.silu(e.gate_proj(h)) * e.up_proj(h)))
        return jnp.einsum("ebtd,bte->btd", each(self.mlp.experts), shares)


def saved(model, folder):
    """Every weight is drawn anew, since norms of 1 and biases of 0 would hide a mix-up."""
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5) if name.endswith("_var") else tensor.normal_(0, 0.5)
    model.save_pretrained(folder, max_shard_size=2000)
    return model.eval()


def assert_same_outputs(theirs, ours, inputs, record_property):
    error = relative_error(theirs(torch.tensor(inputs)).logits.detach(), ours)
    record_property("the families of transformers", float(error))
    assert error < 1e-5


def there_and_back(tmp_path, original, model, run, mapping, record_property):
    structure, shapes = nnx.split(model)
    convert = by_name(shapes, **mapping) if mapping else None
    params = load_weights(shapes, tmp_path / "base", convert=convert)

    @jax.jit
    def outputs_and_grads(params):
        outputs, pull = jax.vjp(lambda params: run(nnx.merge(structure, params)), params)
        return outputs, pull(outputs)[0]

    before, grads = outputs_and_grads(params)
    assert_same_outputs(original, before, TOKENS, record_property)
    tx = optax.chain(oe.nadamw(0.05), oe.ema(0.5))
    average = oe.ema_params(jax.jit(tx.update)(grads, tx.init(params), params)[1])
    after, _ = outputs_and_grads(average)
    assert relative_error(after, before) > 0.01

    save_like(tmp_path / "out", average, like=tmp_path / "base", convert=convert)
    assert_same_outputs(loaded(tmp_path / "out"), after, TOKENS, record_property)
    again, _ = outputs_and_grads(load_weights(shapes, tmp_path / "out", convert=convert))
    assert relative_error(again, after) < 1e-6


PROJECTIONS = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
EXPERTS = {"block_sparse_moe": "mlp", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
DECODERS = {
    "Llama": ({}, Llama, {}),
    "Gemma": (
        {"head_dim": 6},
        Gemma,
        {"through": {"*norm.weight": (lambda x: x + 1, lambda x: x - 1)}},
    ),
    "Phi3": ({}, Llama, {"rename": PROJECTIONS}),
    "Mixtral": ({"num_local_experts": 3}, lambda *a: Llama(*a, MixtralLayer), {"rename": EXPERTS}),
}


@pytest.mark.parametrize("family", DECODERS)
def test_a_scanned_decoder(tmp_path, family, record_property):
    (options, make, mapping), kind = DECODERS[family], getattr(transformers, f"{family}ForCausalLM")
    original = saved(kind(kind.config_class(**SIZES, **options)), tmp_path / "base")
    model = nnx.eval_shape(lambda: make(config_in(tmp_path / "base"), nnx.Rngs(0)))
    there_and_back(tmp_path, original, model, lambda model: model(TOKENS), mapping, record_property)


def test_gpt2(tmp_path, record_property):
    sizes = {"vocab_size": 16, "n_embd": 8, "n_layer": 2, "n_head": 2, "n_positions": 8}
    original = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    original = saved(original, tmp_path / "base")
    model = nnx.eval_shape(lambda: nnx.Dict(transformer=flax_mirror(original.transformer)))

    def run(model):
        return logits_in_jax(model.transformer, TOKENS, heads=2)

    there_and_back(tmp_path, original, model, run, {}, record_property)


class Unit(nnx.Module):
    def __init__(self, inputs, outputs, size, stride, rngs):
        options = {"padding": size // 2, "use_bias": False, "rngs": rngs}
        self.convolution = nnx.Conv(inputs, outputs, (size, size), stride, **options)
        self.normalization = nnx.BatchNorm(outputs, momentum=0.5, rngs=rngs)

    def __call__(self, x):
        return self.normalization(self.convolution(x))


class ResNet(nnx.Module):
    """A stem, one basic block and a head."""

    def __init__(self, classes, rngs):
        self.stem, self.shortcut = Unit(3, 4, 7, 2, rngs), Unit(4, 6, 1, 1, rngs)
        self.layer = nnx.List([Unit(4, 6, 3, 1, rngs), Unit(6, 6, 3, 1, rngs)])
        self.head = nnx.Linear(6, classes, rngs=rngs)

    def __call__(self, x):
        x = nnx.relu(self.stem(jnp.moveaxis(x, 1, -1)))
        x = nnx.max_pool(x, (3, 3), (2, 2), [(1, 1)] * 2)
        x = nnx.relu(self.layer[1](nnx.relu(self.layer[0](x))) + self.shortcut(x))
        return self.head(x.mean((1, 2)))


def test_a_resnet_with_batch_norm_and_a_new_head(tmp_path, record_property):
    kind, base, out = transformers.ResNetForImageClassification, tmp_path / "base", tmp_path / "out"
    sizes = {"embedding_size": 4, "hidden_sizes": [6], "depths": [1], "layer_type": "basic"}
    original = saved(kind(kind.config_class(**sizes, num_labels=5)), base)
    run = nnx.jit(lambda model: nnx.view(model, use_running_average=True)(IMAGES))

    same, model = (nnx.jit(ResNet, static_argnums=0)(n, nnx.Rngs(0)) for n in (5, 3))
    rename = {
        "resnet.embedder.embedder": "stem",
        "resnet.encoder.stages.0.layers.0": "",
        "classifier.1": "head",
    }
    convert = by_name(nnx.state(model), rename=rename)
    nnx.update(same, load_weights(nnx.state(same), base, convert=convert))
    assert_same_outputs(original, run(same), IMAGES, record_property)
    body = nnx.state(model, nnx.Not(nnx.PathContains("head")))
    nnx.update(model, load_weights(body, base, convert=convert, ignore="classifier.*"))

    optimizer = nnx.Optimizer(model, oe.nadamw(0.05), wrt=nnx.Param)
    nnx.jit(lambda m, o: o.update(m, nnx.grad(lambda m: m(IMAGES).var())(m)))(model, optimizer)
    options = {"like": base, "convert": convert, "config": {"num_labels": 3}}
    with refused("old values: .*running_.*batch statistics.*whole state"):
        save_like(out, nnx.state(model, nnx.Param), **options)
    save_like(out, nnx.state(model), **options)
    assert_same_outputs(loaded(out, kind), run(model), IMAGES, record_property)
    again = load_weights(nnx.state(model), out, convert=convert)
    assert jax.tree.all(jax.tree.map(np.array_equal, again, nnx.state(model)))


def test_weight_norm_with_the_manuals_mapping():
    layer = torch.nn.utils.parametrizations.weight_norm(torch.nn.Conv1d(3, 3, 3, bias=False), dim=2)
    layer.parametrizations.weight.original0.data.uniform_(1, 2)
    params = {"kernel": jnp.zeros((3, 3, 3)), "scale": jnp.zeros((3, 1, 1))}
    rename = {"parametrizations.weight.original1": "kernel"}
    rename["parametrizations.weight.original0"] = "scale"
    convert = by_name(params, rename=rename, through={"*original0": (np.transpose, np.transpose)})
    kernel, scale = load_weights(params, layer.state_dict(), convert=convert).values()
    norm = np.sqrt(np.sum(kernel**2, axis=(1, 2), keepdims=True))
    assert relative_error(scale * kernel / norm, layer.weight.detach().numpy().T) < 1e-6
