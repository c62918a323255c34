"""Tied weights and LoRA's scale, as transformers, PEFT and diffusers read our folders."""

import json

import diffusers
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import peft
import pytest
import torch
import transformers
from flax import nnx
from llama import Llama, config_in
from safetensors.numpy import load_file, save_file

from optax_ema.pytorch import by_name, load_weights, save_like
from tests.helpers import MODEL, manage, random_like, refused, relative_error
from tests.parity.test_hugging_face import TOKENS, llama, loaded

pytestmark = pytest.mark.usefixtures("standard_promotion")


def with_all_names(model, folder):
    """Saves a model with each tied weight under all its names, as a converted pickle has them."""
    model.save_pretrained(folder)
    weights = {name: x.numpy().copy() for name, x in model.state_dict().items()}
    save_file(weights, folder / MODEL, {"format": "pt"})
    return weights


@pytest.mark.parametrize("stores_head", [False, True])
def test_a_trained_head_beside_a_tied_folder_is_exported_untied(tmp_path, stores_head):
    original, base = llama(tie_word_embeddings=True), tmp_path / "base"
    if stores_head:
        with_all_names(original, base)
    else:
        original.save_pretrained(base, max_shard_size=1000)
    config = config_in(base) | {"tie_word_embeddings": False}
    structure, shapes = nnx.split(nnx.eval_shape(lambda: Llama(config, nnx.Rngs(0))))
    logits = jax.jit(lambda params: nnx.merge(structure, params)(TOKENS))
    params = load_weights(shapes, base)
    assert relative_error(original(torch.tensor(TOKENS)).logits.detach(), logits(params)) < 1e-5
    assert ("not stored but tied" in by_name(shapes).describe(base)) != stores_head

    trained = random_like(params, seed=0)
    save_like(tmp_path / "out", trained, like=base)
    exported = loaded(tmp_path / "out")
    assert not exported.config.tie_word_embeddings
    assert relative_error(exported(torch.tensor(TOKENS)).logits.detach(), logits(trained)) < 1e-5


def t5(**options):
    sizes = {"vocab_size": 16, "d_model": 8, "d_kv": 4, "d_ff": 6, "num_layers": 1, "num_heads": 2}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, **options))


def bart():
    sizes = {"vocab_size": 16, "d_model": 8, "max_position_embeddings": 8}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 1, f"{side}_ffn_dim": 6}
    return transformers.BartForConditionalGeneration(transformers.BartConfig(**sizes))


def bert():
    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 6, "num_attention_heads": 1}
    return transformers.BertForMaskedLM(transformers.BertConfig(num_hidden_layers=1, **sizes))


@pytest.mark.parametrize("make", [t5, bart, bert])
def test_the_aliases_of_a_model_follow_the_names_that_it_saves(tmp_path, make):
    model = make()
    with_all_names(model, tmp_path / "base")
    for parameter in model.parameters():
        parameter.data.normal_()
    model.save_pretrained(tmp_path / "trained")
    save_like(tmp_path / "out", load_file(tmp_path / "trained" / MODEL), like=tmp_path / "base")
    stored = {name: torch.tensor(x) for name, x in load_file(tmp_path / "out" / MODEL).items()}
    torch.testing.assert_close(stored, model.state_dict(), rtol=0, atol=0)


def test_a_t5_with_all_four_names_takes_a_head_of_its_own(tmp_path):
    model = t5()
    weights = with_all_names(model, tmp_path / "base")
    shared, head = np.random.default_rng(0).normal(size=(2, 16, 8)).astype(np.float32)
    params = {name: x for name, x in weights.items() if "embed_tokens" not in name}
    params |= {"shared.weight": shared, "lm_head.weight": head}
    save_like(tmp_path / "out", params, like=tmp_path / "base")
    exported = loaded(tmp_path / "out", type(model))
    assert exported.config.scale_decoder_outputs
    np.testing.assert_array_equal(exported.lm_head.weight.detach(), head)
    for side in (exported.encoder, exported.decoder):
        np.testing.assert_array_equal(side.embed_tokens.weight.detach(), shared)


@pytest.mark.parametrize(
    ("make", "head"),
    [(t5, "lm_head.weight"), (bart, "lm_head.weight"), (bert, "cls.predictions.decoder.weight")],
)
def test_only_a_decoder_only_model_is_untied(tmp_path, make, head):
    model = make()
    model.save_pretrained(tmp_path / "base")
    params = load_file(tmp_path / "base" / MODEL) | {head: np.zeros((16, 8), np.float32)}
    params = load_weights(params, tmp_path / "base")
    np.testing.assert_array_equal(params[head], model.get_input_embeddings().weight.detach())
    save_like(tmp_path / "same", params, like=tmp_path / "base")
    assert load_file(tmp_path / "same" / MODEL).keys() == params.keys() - {head}
    with refused("the config ties the two"):
        save_like(tmp_path / "out", params | {head: params[head] + 1}, like=tmp_path / "base")
    assert not (tmp_path / "out").exists()


def test_the_advice_to_use_a_folder_that_is_not_tied(tmp_path):
    model = bert()
    model.config.tie_word_embeddings = False
    untied = type(model)(model.config)
    untied.save_pretrained(tmp_path / "base")
    weights = {name: torch.randn_like(x) for name, x in untied.state_dict().items()}
    save_like(tmp_path / "out", weights, like=tmp_path / "base")
    torch.testing.assert_close(loaded(tmp_path / "out", type(model)).state_dict(), weights)


RENAME = {"base_model.model": "", "lora_A.weight": "lora_a", "lora_B.weight": "lora_b"}
TRANSPOSE = {"*": (np.transpose, np.transpose)}
PATTERNS = {"rank_pattern": {"v_proj": 3}, "alpha_pattern": {r"1\.self_attn\.q_proj": 10}}


def shapes_of_factors(layers):
    shapes = {}
    for name, layer in layers.items():
        outputs, rank = layer.lora_B["default"].weight.shape
        shapes[f"{name}.lora_a"] = np.zeros((layer.in_features, rank), np.float32)
        shapes[f"{name}.lora_b"] = np.zeros((rank, outputs), np.float32)
    return shapes


def lora_layers(model):
    return {n: x for n, x in model.named_modules() if isinstance(x, peft.tuners.lora.Linear)}


def assert_both_add_the_same(layers, factors, lora_scale):
    assert layers
    for name, layer in layers.items():
        ours = lora_scale * factors[f"{name}.lora_a"] @ factors[f"{name}.lora_b"]
        assert relative_error(ours, layer.get_delta_weight("default").detach().T) < 1e-6


@pytest.mark.parametrize("lora_scale", [1, np.float32(0.5)])
@pytest.mark.parametrize(
    "options",
    [{"lora_alpha": 4}, {"lora_alpha": 2, "use_rslora": True}, {"lora_alpha": 2, **PATTERNS}],
)
def test_both_sides_of_an_adapter_add_the_same_matrix(tmp_path, options, lora_scale):
    targets = ["q_proj", "v_proj"]
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False, **options)
    adapted = peft.get_peft_model(llama(), config)
    adapted.save_pretrained(base := tmp_path / "base")
    layers = lora_layers(adapted.base_model.model)
    shapes = shapes_of_factors(layers)
    convert = by_name(shapes, rename=RENAME, through=TRANSPOSE)
    with refused("scales .*lora_B.*Pass lora_scale"):
        load_weights(shapes, base, convert=convert)
    with refused("Pass lora_scale"):
        save_like(tmp_path / "out", shapes, like=base, convert=convert)
    assert " / lora_scale, through" in convert.describe(base)

    factors = load_weights(shapes, base, convert=convert, lora_scale=lora_scale)
    assert_both_add_the_same(layers, factors, lora_scale)
    trained = random_like(factors, seed=0)
    save_like(tmp_path / "out", trained, like=base, convert=convert, lora_scale=lora_scale)
    again = peft.PeftModel.from_pretrained(llama(), tmp_path / "out")
    assert_both_add_the_same(lora_layers(again.base_model.model), trained, lora_scale)


def test_the_scale_in_the_metadata_of_a_diffusers_adapter(tmp_path):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = diffusers.UNet2DModel(
        4, block_out_channels=[4], norm_num_groups=2, attention_head_dim=2, **blocks
    )
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=["to_q"], init_lora_weights=False)
    peft.inject_adapter_in_model(config, unet)
    diffusers.loaders.StableDiffusionLoraLoaderMixin.save_lora_weights(
        tmp_path, peft.get_peft_model_state_dict(unet), unet_lora_adapter_metadata=config.to_dict()
    )
    shapes = shapes_of_factors(lora_layers(unet))
    convert = by_name(shapes, rename=RENAME | {"unet": ""}, through=TRANSPOSE)
    with refused("by 3. Pass lora_scale"):
        load_weights(shapes, tmp_path, convert=convert)
    factors = load_weights(shapes, tmp_path, convert=convert, lora_scale=1)
    assert_both_add_the_same(lora_layers(unet), factors, 1)


def test_the_command_takes_a_lora_scale(command, tmp_path):
    config = peft.LoraConfig(r=2, lora_alpha=8, target_modules=["layers.0.self_attn.q_proj"])
    peft.get_peft_model(llama(), config).save_pretrained("like")
    factors = {"lora_A": {"kernel": jnp.ones((8, 2))}, "lora_B": {"kernel": jnp.ones((2, 8))}}
    manage(tmp_path / "run", lambda _: ocp.args.StandardSave(factors), [1])
    rename = "--rename=base_model.model.model.layers.0.self_attn.q_proj="
    arguments = "merge", "run", "--like=like", rename, "--out=out"
    assert "--lora-scale" in command(*arguments)
    assert "positive number" in command(*arguments, "--lora-scale=0")
    command(*arguments, "--lora-scale=3")
    (layer,) = lora_layers(peft.PeftModel.from_pretrained(llama(), "out")).values()
    assert layer.get_delta_weight("default").unique().tolist() == [3 * 2]


def test_a_lora_scale_needs_an_adapters_config(tmp_path):
    weights = {"q.lora_B.weight": np.ones((3, 2), np.float32)}
    save_file(weights, tmp_path / MODEL)
    for source in (weights, tmp_path):
        with refused("lora_scale .*is given.*adapter's folder"):
            load_weights(weights, source, lora_scale=2)
    config = {"r": 2, "lora_alpha": 1}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    assert (
        load_weights(weights, tmp_path, convert=dict, lora_scale=2)["q.lora_B.weight"] == 0.25
    ).all()
