"""transformers, PEFT and diffusers write the checkpoints, and load the folders that we write."""

import hashlib

import diffusers
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import peft
import pytest
import tokenizers
import torch
import transformers
from accelerate import Accelerator
from fine_tune_smollm2 import ROPE_BASE, Layer, Llama
from flax import nnx
from transformers import AutoModelForCausalLM, AutoTokenizer

import optax_ema as oe
from tests.helpers import files, manage, random_like, relative_error

pytestmark = pytest.mark.usefixtures("standard_promotion")

TOKENS = np.arange(12).reshape(2, 6)
TEMPLATE = "{{ messages[0].content }} w1"


def llama(**options):
    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "rope_theta": ROPE_BASE}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **heads, **options))


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(16)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="w0", chat_template=TEMPLATE
    )


def assert_the_tokenizer_loads(folder):
    chat = [{"role": "user", "content": "w3 w7"}]
    assert AutoTokenizer.from_pretrained(folder).apply_chat_template(chat)["input_ids"] == [3, 7, 1]


def loaded(folder, kind=AutoModelForCausalLM):
    model, info = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(info[f"{fault}_keys"] for fault in ("missing", "unexpected", "mismatched"))
    return model


def assert_is_the_mean(actual, state_dicts):
    assert actual.keys() == state_dicts[0].keys()
    assert any(not torch.equal(state_dicts[0][name], state_dicts[-1][name]) for name in actual)
    for name, tensor in actual.items():
        mean = torch.stack([each[name].double() for each in state_dicts]).mean(0)
        np.testing.assert_allclose(tensor.double(), mean, rtol=2**-23, atol=3e-8)


def train(model, run):
    """Checkpoints of the steps 4, 8 and 12, the final model, and the trainer's state."""
    options = {"max_steps": 12, "save_steps": 4, "learning_rate": 0.02, "use_cpu": True}
    arguments = transformers.TrainingArguments(run, **options, report_to=[], disable_tqdm=True)
    data = [{"input_ids": row, "labels": row} for row in TOKENS.tolist()]
    trainer = transformers.Trainer(
        model, arguments, train_dataset=data, processing_class=tokenizer()
    )
    trainer.train(), trainer.save_model(), trainer.save_state()
    return [run / f"checkpoint-{step}" for step in (4, 8, 12)]


@pytest.mark.parametrize(("shard_size", "is_tied"), [(1000, False), (1000, True), ("1GB", True)])
def test_a_trainers_run(command, tmp_path, shard_size, is_tied):
    model = llama(tie_word_embeddings=is_tied)
    save = model.save_pretrained
    model.save_pretrained = lambda *a, **k: save(*a, **k, max_shard_size=shard_size)
    checkpoints, before = train(model, tmp_path / "run"), files(tmp_path / "run")
    assert "mean of 3" in command("merge", "run", "--like", "run", "--out", "best")

    best = loaded("best")
    assert_is_the_mean(best.state_dict(), [loaded(path).state_dict() for path in checkpoints])
    assert (best.lm_head.weight is best.model.embed_tokens.weight) == is_tied
    assert_the_tokenizer_loads("best")
    state = {
        "optimizer.pt",
        "rng_state.pth",
        "scheduler.pt",
        "trainer_state.json",
        "training_args.bin",
    }
    names = {path.name for path in (tmp_path / "best").iterdir()}
    assert names == {path.name for path in checkpoints[-1].iterdir()} - state
    assert ("model.safetensors.index.json" in names) == (shard_size == 1000)
    assert files(tmp_path / "run") == before

    command("merge", *sorted(checkpoints), "--last=2", "--like=run", "--out=two")
    assert_is_the_mean(
        loaded("two").state_dict(), [loaded(p).state_dict() for p in checkpoints[1:]]
    )


@pytest.mark.parametrize("name", ["default", "style"])
def test_a_peft_run(command, tmp_path, name):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    checkpoints = train(peft.get_peft_model(llama(), config, name), tmp_path / "run")
    command("merge", "run", "--like", "run", "--out", "best")

    def adapter(folder):
        model = peft.PeftModel.from_pretrained(llama(), folder)
        result = model.load_adapter(folder, "again")
        assert result.missing_keys == result.unexpected_keys == []
        return peft.get_peft_model_state_dict(model)

    subfolder = "" if name == "default" else name
    assert_is_the_mean(adapter("best"), [adapter(path / subfolder) for path in checkpoints])


@pytest.mark.parametrize("saving", [{}, {"variant": "fp16", "max_shard_size": 4000}])
def test_a_diffusers_run(command, tmp_path, saving):
    """Saved as the example scripts do it: through accelerate's hook, with a pipeline at the end."""
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = diffusers.UNet2DModel(
        4, block_out_channels=[4], norm_num_groups=2, attention_head_dim=2, **blocks
    )
    average = diffusers.EMAModel(unet.parameters(), model_cls=type(unet), model_config=unet.config)
    accelerator, saved = Accelerator(cpu=True), []

    def hook(models, weights, folder):
        unet.save_pretrained(f"{folder}/unet", **saving)
        average.copy_to((copy := diffusers.UNet2DModel.from_config(unet.config)).parameters())
        (copy if saving else average).save_pretrained(f"{folder}/unet_ema", **saving)
        saved.append(copy.state_dict())

    accelerator.register_save_state_pre_hook(hook)
    for step in (500, 1000, 1500):
        for parameter in unet.parameters():
            parameter.data += 0.02 * torch.randn_like(parameter)
        average.step(unet.parameters())
        accelerator.save_state(str(tmp_path / f"run/checkpoint-{step}"))
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(tmp_path / "run")

    assert "'unet', 'unet_ema'" in command("merge", "run", "--like=run", "--out=best")
    command("merge", "run", "--like=run", "--item=unet_ema", "--out=best")
    best, info = diffusers.UNet2DModel.from_pretrained(
        "best", variant=saving.get("variant"), output_loading_info=True
    )
    assert not any(info.values())
    assert_is_the_mean(best.state_dict(), saved)


def test_accelerates_three_models_are_one_checkpoint(tmp_path):
    accelerator = Accelerator(cpu=True)
    for value in (1, 5, 9):
        torch.nn.init.constant_(accelerator.prepare(torch.nn.Linear(1, 1)).weight, value)
    accelerator.save_state(str(tmp_path))
    with pytest.warns(UserWarning, match="model_1.safetensors, model_2.safetensors"):
        assert oe.posthoc.merge(tmp_path).params["weight"] == 1


def in_the_hubs_cache(original, cache):
    """Links into a folder of blobs, which the hub's own client then finds."""
    repository, commit = cache / "models--someone--llama", "3f" * 20
    snapshot = repository / "snapshots" / commit
    original.save_pretrained(snapshot, max_shard_size=1000), tokenizer().save_pretrained(snapshot)
    (repository / "blobs").mkdir()
    for file in list(snapshot.iterdir()):
        blob = file.rename(repository / "blobs" / hashlib.sha256(file.read_bytes()).hexdigest())
        file.symlink_to(f"../../blobs/{blob.name}")
    options = {"cache_dir": cache, "revision": commit, "local_files_only": True}
    found = transformers.utils.cached_file("someone/llama", "config.json", **options)
    return found.removesuffix("config.json")


class Unscanned(nnx.Module):
    def __init__(self, config, rngs):
        width, vocabulary = config.hidden_size, config.vocab_size
        self.model = nnx.Dict(
            embed_tokens=nnx.Embed(vocabulary, width, rngs=rngs),
            layers=nnx.List([Layer(config, rngs) for _ in range(config.num_hidden_layers)]),
            norm=nnx.RMSNorm(width, epsilon=config.rms_norm_eps, rngs=rngs),
        )
        self.dropout = nnx.Dropout(0.0, rngs=rngs)

    def __call__(self, tokens):
        x = self.model.embed_tokens(tokens)
        for layer in self.model.layers:
            x = layer(x)
        return self.model.embed_tokens.attend(self.model.norm(x))


def after_training(model):
    """The optimizer after two steps, and the logits of its average, which is made by hand."""
    optimizer = nnx.Optimizer(model, optax.chain(optax.sgd(0.2), oe.ema(0.5)), wrt=nnx.Param)
    mean = jax.tree.map(jnp.copy, nnx.state(model, nnx.Param))
    for seed in (1, 2):
        optimizer.update(model, random_like(nnx.state(model, nnx.Param), seed))
        mean = jax.tree.map(lambda a, x: (a + x) / 2, mean, nnx.state(model, nnx.Param))
    nnx.update(averaged := nnx.clone(model), mean)
    return optimizer, nnx.jit(lambda model: model(TOKENS))(averaged)


def assert_same_logits(folder, expected):
    logits = loaded(folder)(torch.tensor(TOKENS)).logits.numpy(force=True)
    assert relative_error(logits, expected) < 1e-5
    assert_the_tokenizer_loads(folder)
    assert not any(path.is_symlink() for path in folder.iterdir())


def test_an_nnx_average_through_save_like_and_through_extract(command, tmp_path):
    original = llama(tie_word_embeddings=True)
    like, model = (
        in_the_hubs_cache(original, tmp_path / "hub"),
        Unscanned(original.config, nnx.Rngs(0)),
    )
    optimizer, logits = after_training(model)
    oe.pytorch.save_like("saved", oe.ema_params(optimizer.opt_state), like=like)
    assert_same_logits(tmp_path / "saved", logits)

    everything = {"model": nnx.state(model), "optimizer": nnx.state(optimizer)}
    manage(tmp_path / "run", lambda step: ocp.args.StandardSave(everything), [2])
    command("extract", "run", "--item=model", "--like", like, "--out=extracted")
    assert_same_logits(tmp_path / "extracted", logits)


def test_a_scanned_average_needs_a_convert(command, tmp_path):
    original = llama()
    like, model = (
        in_the_hubs_cache(original, tmp_path / "hub"),
        Llama(original.config, False, nnx.Rngs(0)),
    )
    optimizer, logits = after_training(model)
    params = oe.ema_params(optimizer.opt_state)
    convert = oe.pytorch.by_name(params, rename={"model": ""}, stacked={"layers": 0})
    oe.pytorch.save_like("saved", params, like=like, convert=convert)
    assert_same_logits(tmp_path / "saved", logits)

    manage(tmp_path / "run", lambda step: ocp.args.StandardSave(nnx.state(optimizer)), [2])
    line = command("extract", "run", "--like", like, "--out=extracted")
    assert "save_like(out, params, like=like, convert=oe.pytorch.by_name(params, stacked=" in line


def test_a_torch_state_dict_in_bfloat16(tmp_path):
    llama().save_pretrained(tmp_path / "like")
    weights = {name: (x + 1).bfloat16() for name, x in llama().state_dict().items()}
    oe.pytorch.save_like(tmp_path / "out", weights, like=tmp_path / "like")
    for name, tensor in loaded(tmp_path / "out").state_dict().items():
        assert torch.equal(tensor, weights[name].float())
