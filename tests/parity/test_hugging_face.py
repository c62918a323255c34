"""transformers, PEFT and diffusers write the checkpoints, and load the folders that we write."""

import hashlib
import json
import re
import sys
from pathlib import Path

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
from accelerate.utils import ProjectConfiguration
from flax import nnx
from llama import Llama, config_in
from safetensors.numpy import load_file, save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import AutoModelForCausalLM, AutoTokenizer

import optax_ema as oe
from tests.helpers import MODEL, ROOT, files, lay_out, manage, random_like, refused, relative_error

pytestmark = pytest.mark.usefixtures("standard_promotion")

TOKENS = np.arange(12).reshape(2, 6)
TEMPLATE = "{{ messages[0].content }} w1"


def llama(**options):
    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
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
        nearest = mean.to(state_dicts[0][name].dtype)
        if nearest.dtype == torch.bfloat16:  # It is either neighbour of the mean.
            beyond = torch.nextafter(nearest, ((mean - nearest) * 1e30).to(nearest.dtype) + nearest)
            assert ((tensor == nearest) | (tensor == beyond)).all(), name
        else:
            assert torch.equal(tensor, nearest), name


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


@pytest.mark.parametrize(
    ("shard_size", "is_tied", "dtype"),
    [(1000, False, torch.float32), (1000, True, torch.bfloat16), ("1GB", True, torch.float32)],
)
def test_a_trainers_run(command, tmp_path, shard_size, is_tied, dtype):
    rope = {"rope_type": "default", "rope_theta": 5.0}
    model = llama(tie_word_embeddings=is_tied, rope_parameters=rope, eos_token_id=7).to(dtype)
    save = model.save_pretrained
    model.save_pretrained = lambda *a, **k: save(*a, **k, max_shard_size=shard_size)
    checkpoints, before = train(model, tmp_path / "run"), files(tmp_path / "run")
    assert "mean of 3" in command("merge", "run", "--last", 3, "--out", "best")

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

    llama().save_pretrained("base")
    command("merge", *sorted(checkpoints), "--last=2", "--like=base", "--out=two")
    for folder in ("best", "two"):
        assert loaded(folder).config.rope_parameters == rope
        assert loaded(folder).generation_config == loaded(checkpoints[-1]).generation_config
    assert_is_the_mean(
        loaded("two").state_dict(), [loaded(p).state_dict() for p in checkpoints[1:]]
    )


@pytest.mark.parametrize("name", ["default", "style"])
def test_a_peft_run(command, tmp_path, name):
    config = peft.LoraConfig(
        r=2, lora_alpha=7, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"
    )
    checkpoints = train(peft.get_peft_model(llama(), config, name), tmp_path / "run")
    command("merge", "run", "--last", 3, "--out", "best")

    def adapter(folder):
        model = peft.PeftModel.from_pretrained(llama(), folder)
        result = model.load_adapter(folder, "again")
        assert result.missing_keys == result.unexpected_keys == []
        return peft.get_peft_model_state_dict(model)

    subfolder = "" if name == "default" else name
    assert_is_the_mean(adapter("best"), [adapter(path / subfolder) for path in checkpoints])
    assert peft.PeftConfig.from_pretrained("best").lora_alpha == 7
    assert_the_tokenizer_loads("best")

    base = llama()
    torch.manual_seed(1)
    peft.get_peft_model(base, config).save_pretrained("other")
    assert "add_weighted_adapter" in command("merge", "best", "other", "--out=both")


@pytest.mark.parametrize("has_router", [False, True])
def test_a_sentence_model_with_its_modules(command, tmp_path, has_router):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "vocab_size": 16}
    bert = transformers.BertModel(transformers.BertConfig(num_hidden_layers=1, **sizes))
    bert.save_pretrained("bert"), tokenizer().save_pretrained("bert")

    def tower():
        return [modules.Transformer("bert"), modules.Pooling(8), modules.Dense(8, 4)]

    parts = [modules.Router.for_query_document(tower(), tower())] if has_router else tower()
    model, saved = SentenceTransformer(modules=[*parts, modules.Normalize()], device="cpu"), []
    for step in (1, 2):
        for parameter in model.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)
        model.save(f"run/checkpoint-{step}", create_model_card=False)
        saved.append({name: x.clone() for name, x in model.state_dict().items()})
    command("merge", "run", "--out=best")
    assert files(tmp_path / "best").keys() == files(tmp_path / "run/checkpoint-2").keys()
    assert_is_the_mean((best := SentenceTransformer("best")).state_dict(), saved)
    model.load_state_dict({name: (x + saved[1][name]) / 2 for name, x in saved[0].items()})
    np.testing.assert_array_equal(best.encode_query("w3 w7"), model.encode_query("w3 w7"))

    command("merge", "run", "--dtype=bfloat16", "--out=narrow")
    assert {x.dtype for x in SentenceTransformer("narrow").parameters()} == {torch.bfloat16}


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

    assert "'unet', 'unet_ema'" in command("merge", "run", "--out=best")
    command("merge", "run", "--item=unet_ema", "--out=best")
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


def test_accelerates_own_numbers_are_not_taken_for_steps(tmp_path):
    numbering = ProjectConfiguration(str(tmp_path), automatic_checkpoint_naming=True)
    accelerator = Accelerator(cpu=True, project_config=numbering)
    layer = accelerator.prepare(torch.nn.Linear(1, 1))
    for value in (1, 2, 6):
        torch.nn.init.constant_(layer.weight, value)
        accelerator.save_state()
    assert oe.posthoc.merge(tmp_path / "checkpoints").params["weight"] == 3
    with refused("checkpoint_2 count saves"):
        oe.posthoc.merge(tmp_path / "checkpoints", sigma_rel=0.2)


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


def test_a_scanned_average_through_save_like_and_through_extract(command, tmp_path):
    like = in_the_hubs_cache(llama(tie_word_embeddings=True), tmp_path / "hub")
    model = Llama(config_in(like), nnx.Rngs(0))
    model.dropout = nnx.Dropout(0.0, rngs=nnx.Rngs(0))
    optimizer, logits = after_training(model)
    oe.pytorch.save_like("saved", oe.ema_params(optimizer.opt_state), like=like)
    assert_same_logits(tmp_path / "saved", logits)

    everything = {"model": nnx.state(model), "optimizer": nnx.state(optimizer)}
    manage(tmp_path / "run", lambda step: ocp.args.StandardSave(everything), [2])
    command("extract", "run", "--item=model", "--like", like, "--out=extracted")
    assert_same_logits(tmp_path / "extracted", logits)


def test_a_torch_state_dict_in_bfloat16(tmp_path):
    llama().save_pretrained(tmp_path / "like")
    weights = {name: (x + 1).bfloat16() for name, x in llama().state_dict().items()}
    oe.pytorch.save_like(tmp_path / "out", weights, like=tmp_path / "like")
    for name, tensor in loaded(tmp_path / "out").state_dict().items():
        assert torch.equal(tensor, weights[name].float())


def test_a_tied_head_that_the_folder_stores_too_stays_tied(tmp_path):
    (original := llama(tie_word_embeddings=True)).save_pretrained(like := tmp_path / "like")
    save_file(
        {n: x.numpy() for n, x in original.state_dict().items()}, like / MODEL, {"format": "pt"}
    )
    params = oe.pytorch.load_weights(nnx.state(Llama(config_in(like), nnx.Rngs(0))), like)
    oe.pytorch.save_like(tmp_path / "out", jax.tree.map(jnp.negative, params), like=like)
    shipped = loaded(tmp_path / "out")
    assert shipped.lm_head.weight is shipped.model.embed_tokens.weight
    assert torch.equal(shipped.lm_head.weight, -original.lm_head.weight)


@pytest.mark.parametrize(
    "kind", ["ViTForImageClassification", "GPTNeoXForCausalLM", "MixtralForCausalLM"]
)
def test_names_that_transformers_changes_on_loading(tmp_path, kind):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 16}
    heads, kind = {"num_attention_heads": 2, "num_key_value_heads": 2}, getattr(transformers, kind)
    (model := kind(kind.config_class(**sizes, **heads))).save_pretrained(tmp_path / "original")
    weights = {name: x + 1 for name, x in model.state_dict().items()}
    with refused("save_original_format=False"):
        oe.pytorch.save_like(tmp_path / "out", weights, like=tmp_path / "original")
    model.save_pretrained(tmp_path / "new", save_original_format=False)
    oe.pytorch.save_like(tmp_path / "out", weights, like=tmp_path / "new")
    torch.testing.assert_close(loaded(tmp_path / "out", kind).state_dict(), weights, rtol=0, atol=0)


def test_berts_old_names_for_its_norms(tmp_path):
    sizes = {"hidden_size": 4, "vocab_size": 6, "num_hidden_layers": 0, "num_attention_heads": 1}
    (bert := transformers.BertModel(transformers.BertConfig(**sizes))).save_pretrained(tmp_path)
    old = {
        n.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): x
        for n, x in load_file(tmp_path / MODEL).items()
    }
    save_file(old, tmp_path / MODEL, {"format": "pt"})
    norm = {"scale": np.float32([1, 2, 3, 4]), "bias": np.float32([5, 6, 7, 8])}
    oe.pytorch.save_like(
        tmp_path / "out", {"embeddings/LayerNorm": norm}, like=tmp_path, frozen="*"
    )
    shipped = loaded(tmp_path / "out", type(bert)).embeddings.LayerNorm
    assert shipped.weight.tolist() + shipped.bias.tolist() == list(range(1, 9))


def test_a_grown_vocabulary_in_another_dtype(tmp_path):
    llama().bfloat16().save_pretrained(like := tmp_path / "like", max_shard_size=1000)
    model = Llama(config_in(like) | {"vocab_size": 19}, nnx.Rngs(0))
    options = {"config": {"vocab_size": 19}, "dtype": torch.float32}
    oe.pytorch.save_like(out := tmp_path / "out", nnx.state(model), like=like, **options)
    shipped = loaded(out)
    assert (
        relative_error(shipped(torch.tensor(TOKENS + 7)).logits.detach(), model(TOKENS + 7)) < 1e-5
    )
    shipped.save_pretrained(tmp_path / "again", max_shard_size=1000)
    ours, theirs = (
        json.loads((tmp_path / f / f"{MODEL}.index.json").read_text()) for f in ("out", "again")
    )
    assert ours["metadata"] == theirs["metadata"]


def test_a_processors_second_tokenizer_is_copied(tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"w0": 0, "w3": 1}, "w0"))
    second = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    llama().save_pretrained(like := tmp_path / "like"), tokenizer().save_pretrained(like)
    second.save_pretrained(like / "qformer_tokenizer")
    oe.pytorch.save_like(out := tmp_path / "out", llama().state_dict(), like=like)
    tokenizers_ = (
        AutoTokenizer.from_pretrained(out, subfolder=s) for s in ("", "qformer_tokenizer")
    )
    assert [each("w3").input_ids for each in tokenizers_] == [[3], [1]]


def test_every_file_that_a_tokenizer_of_transformers_names_is_copied(tmp_path):
    sources = Path(transformers.__file__).parent.glob("models/*/tokenization_*.py")
    tables = (
        re.findall(r"^VOCAB_FILES_NAMES = \{(.*?)\}", p.read_text(), re.M | re.S) for p in sources
    )
    names = {
        name for found in tables for table in found for name in re.findall(r': "(.+?)"', table)
    }
    assert "prophetnet.tokenizer" in names
    lay_out(tmp_path / "like", {MODEL: 1} | {name: {} for name in names})
    oe.pytorch.save_like(tmp_path / "out", {"w": np.ones(1)}, like=tmp_path / "like")
    assert set(map(str, files(tmp_path / "out"))) == {MODEL, *names}


def test_the_example_resumes_without_torch_and_transformers_agrees(example, monkeypatch, tmp_path):
    llama(tie_word_embeddings=True).bfloat16().save_pretrained(base := tmp_path / "base")
    tokenizer().save_pretrained(base)
    where, job = ("--model", base, "--folder", tmp_path), "examples/fine_tune_smollm2.py"
    steps = "--steps", 4, "--save-every", 2, "--rate", 0.01
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "torch", None), patch.setitem(sys.modules, "transformers", None)
        example(job, *where, *steps, "--stop-at", 2)
        assert "Resumed at step 2" in example(job, *where, *steps)
    assert "In transformers" in example("examples/check_smollm2.py", *where)


def test_the_manuals_outline_of_a_fine_tune(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (original := llama()).save_pretrained("base")
    names = {"nnx": nnx, "oe": oe, "optax": optax, "base": "base", "batches": [1]}
    names["model"] = Llama(config_in("base"), nnx.Rngs(0))
    names["train_step"] = lambda m, o, x: o.update(m, optax.tree.full_like(nnx.state(m), x))
    page = (ROOT / "docs/hugging_face.md").read_text()
    exec(re.search(r"```py\n(.*?)```", page, re.S)[1], names)
    moved = original.lm_head.weight - loaded("tuned").lm_head.weight
    assert 0 < moved.min() <= moved.max() < 2e-5
