"""Which tensors follow another, on folders made by hand. tests/parity has transformers' models."""

import json

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from safetensors.numpy import load_file

from optax_ema.pytorch import by_name, load_weights, save_like
from tests.helpers import MODEL, assert_same_bits, lay_out, manage, refused

RNG = np.random.default_rng(0)
OLD, OTHER, NEW, HEAD = RNG.normal(size=(4, 30, 7)).astype(np.float32)
EMBED, LM_HEAD = "model.embed_tokens.weight", "lm_head.weight"
LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "tie_word_embeddings": True}
UNTIED = LLAMA | {"tie_word_embeddings": False}
BOTH = {EMBED: OLD, LM_HEAD: OLD}


def layers(model, first, second):
    return {f"{model}.up.weight": first, f"{model}.down.weight": second}


def test_a_copy_of_a_layer_is_an_error_and_either_advice_gives_what_it_says(export, advice):
    like = layers("student", OLD, OTHER) | layers("teacher", OLD, OTHER)
    trained = layers("student", NEW, HEAD)
    shown = advice("may be tied to one that has", trained, like)
    assert shown["tied"] == {"teacher": "student"}
    assert_same_bits(export(trained, like, frozen=shown["frozen"])[0], like | trained)
    expected = trained | layers("teacher", NEW, HEAD)
    assert_same_bits(export(trained, like, tied=shown["tied"])[0], expected)


def test_the_advice_ties_no_more_than_is_equal_and_comes_in_parts_if_it_is_long(export, advice):
    values = {f"a_layer_with_a_long_name_{n}": OLD + n for n in range(4)}
    like = {f"{model}.{name}.weight": x for model in "ab" for name, x in values.items()}
    like |= {"a.last.weight": OTHER, "b.last.weight": -OTHER}
    trained = {name: x + 10 for name, x in like.items() if name.startswith("a.")}
    tied = {}
    while len(tied) < len(values):
        tied |= advice("may be tied to one that has", trained, like, tied=tied)["tied"]
    result, _ = export(trained, like, tied=tied, frozen="b.last.weight")
    followers = {f"b.{name}.weight": x + 10 for name, x in values.items()}
    assert_same_bits(result, like | trained | followers)


def test_a_head_that_the_config_does_not_tie_keeps_its_own_values(export, advice):
    shown = advice("may be tied to one that has", {EMBED: NEW}, BOTH, UNTIED)
    result, config = export({EMBED: NEW}, BOTH, UNTIED, frozen=shown["frozen"])
    assert_same_bits(result, {EMBED: NEW, LM_HEAD: OLD})
    assert config == UNTIED


def test_an_inner_config_may_say_that_the_head_is_not_tied(export):
    entries = {"text_config": {"tie_word_embeddings": False}}
    assert_same_bits(export({EMBED: NEW}, BOTH, entries, frozen="*")[0][LM_HEAD], OLD)


@pytest.mark.parametrize("entries", [LLAMA, {"model_type": "gpt2"}, {}])
@pytest.mark.parametrize("frozen", [(), "*", "lm_head.*"])
def test_a_tied_head_follows_whatever_wildcard_matches_it(export, entries, frozen):
    result, config = export({EMBED: NEW}, BOTH, entries, frozen=frozen)
    assert_same_bits(result, {EMBED: NEW, LM_HEAD: NEW})
    assert config == entries


def test_the_head_of_a_frozen_model_does_not_follow_another_models_embedding(export):
    like = {f"{model}.{name}": OLD for model in ("student", "teacher") for name in BOTH}
    result, _ = export({f"student.{EMBED}": NEW}, like, frozen="*")
    assert_same_bits(result, like | {f"student.{name}": NEW for name in BOTH})


def test_of_two_equal_embeddings_the_head_follows_the_trained_one(export):
    result, _ = export({EMBED: NEW}, BOTH | {"ref.embed.weight": OLD}, frozen="*")
    assert_same_bits(result, {EMBED: NEW, LM_HEAD: NEW, "ref.embed.weight": OLD})


@pytest.mark.parametrize("like", [BOTH, {EMBED: OLD}])
@pytest.mark.parametrize(
    ("params", "options", "expected"),
    [
        ({EMBED: NEW, LM_HEAD: HEAD}, {}, (NEW, HEAD)),
        ({"model/embed_tokens/embedding": NEW, "lm_head/kernel": HEAD.T}, {}, (NEW, HEAD)),
        ({LM_HEAD: HEAD}, {"frozen": "*"}, (OLD, HEAD)),
        ({EMBED: NEW}, {"frozen": LM_HEAD}, (NEW, OLD)),
        ({EMBED: NEW}, {"config": {"tie_word_embeddings": False}}, (NEW, NEW)),
        ({EMBED: NEW, LM_HEAD: HEAD}, {"convert": lambda x: {n: x[n] for n in BOTH}}, (NEW, HEAD)),
    ],
)
def test_a_head_that_is_apart_from_its_embedding_is_untied(export, like, params, options, expected):
    result, config = export(params, like, LLAMA, **options)
    assert_same_bits(result, dict(zip(BOTH, expected, strict=True)))
    assert config == UNTIED


@pytest.mark.parametrize("like", [BOTH, {EMBED: OLD}])
def test_a_head_of_its_own_stays_tied_while_it_is_equal(export, like):
    like = {name: x.astype(jnp.bfloat16) for name, x in like.items()}
    params = {"model/embed_tokens/embedding": jnp.array(NEW), "lm_head/kernel": jnp.array(NEW.T)}
    result, config = export(params, like, LLAMA)
    assert (result.keys(), config) == (like.keys(), LLAMA)
    assert_same_bits(result.get(LM_HEAD, result[EMBED]), result[EMBED])


@pytest.mark.parametrize("make", [np.asarray, jnp.asarray])
def test_one_array_under_two_names_is_rounded_once(export, make):
    like = dict.fromkeys(["a.weight", "b.weight"], np.zeros(NEW.shape, jnp.bfloat16))
    result, _ = export(dict.fromkeys(like, make(NEW)), like)
    assert_same_bits(result["a.weight"], result["b.weight"])
    np.testing.assert_allclose(np.float32(result["a.weight"]), NEW, rtol=2**-7)


@pytest.mark.parametrize("like", [BOTH, {EMBED: OLD}])
def test_an_embedding_never_follows_its_head_by_itself(export, advice, like):
    shown = advice("may be tied to one that has", {LM_HEAD: HEAD}, like, LLAMA)
    result, config = export({LM_HEAD: HEAD}, like, LLAMA, frozen=shown["frozen"])
    assert_same_bits(result, {EMBED: OLD, LM_HEAD: HEAD})
    assert config == UNTIED
    result, config = export({LM_HEAD: HEAD}, like, LLAMA, tied=shown["tied"])
    assert_same_bits(result, dict.fromkeys(like, HEAD))
    assert config == LLAMA


def test_a_tied_model_beside_an_untied_folder_is_offered_the_tie(export, advice):
    like = {"shared.weight": OLD, "encoder.embed_tokens.weight": OTHER, LM_HEAD: HEAD}
    tied = advice("may be tied", {"shared.weight": NEW}, like, UNTIED)["tied"]
    tied |= advice("may be tied", {"shared.weight": NEW}, like, UNTIED, tied=tied)["tied"]
    result, _ = export({"shared.weight": NEW}, like, UNTIED, tied=tied)
    assert_same_bits(result, dict.fromkeys(like, NEW))


def test_naming_a_head_that_a_tied_folder_does_not_store_changes_nothing(export):
    result, config = export({EMBED: NEW}, {EMBED: OLD}, LLAMA, tied={LM_HEAD: EMBED})
    assert_same_bits(result, {EMBED: NEW})
    assert config == LLAMA


def test_a_config_cannot_keep_a_trained_head_tied(advice):
    arguments = {EMBED: NEW, LM_HEAD: HEAD}, {EMBED: OLD}, LLAMA
    advice("Leave tie_word_embeddings out", *arguments, config={"tie_word_embeddings": True})


T5 = dict.fromkeys(
    ["shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight", LM_HEAD], OLD
)


@pytest.mark.parametrize("name", list(T5)[:3])
def test_any_one_of_t5s_embeddings_gives_all_four(export, name):
    result, _ = export({name: NEW}, T5, {"model_type": "t5"})
    assert_same_bits(result, dict.fromkeys(T5, NEW))


@pytest.mark.parametrize("entries", [{}, {"model_type": "t5", "tie_word_embeddings": False}])
def test_t5s_embeddings_follow_shared_and_not_the_head(export, entries):
    result, _ = export({"shared.weight": NEW, LM_HEAD: HEAD}, T5, entries)
    assert_same_bits(result, dict.fromkeys(T5, NEW) | {LM_HEAD: HEAD})


def test_berts_decoder_bias_follows_even_from_zeros(export, advice):
    bias, alias = "cls.predictions.bias", "cls.predictions.decoder.bias"
    like, bert = dict.fromkeys([bias, alias], np.zeros(7, np.float32)), {"model_type": "bert"}
    expected = dict.fromkeys(like, NEW[0])
    assert_same_bits(export({bias: NEW[0]}, like, bert, frozen="*")[0], expected)
    shown = advice("the config ties the two", {alias: NEW[0]}, like, bert, frozen="*")
    assert_same_bits(export({alias: NEW[0]}, like, bert, frozen="*", **shown)[0], expected)


@pytest.mark.parametrize(
    ("like", "entries"),
    [
        (T5, {"model_type": "t5", "is_encoder_decoder": True}),
        ({EMBED: OLD}, LLAMA | {"architectures": ["LlamaModel"]}),
        ({EMBED: OLD}, LLAMA | {"text_config": {}}),
        ({EMBED: OLD}, LLAMA | {"model_type": "zamba2"}),
        ({"biogpt.embed_tokens.weight": OLD}, LLAMA),
    ],
)
def test_where_the_flag_would_not_do_a_head_of_its_own_is_an_error(advice, like, entries):
    params = {next(iter(like)): NEW, LM_HEAD: HEAD}
    advice("the config ties the two.*that is not tied", params, like, entries)


@pytest.mark.parametrize(
    ("tied", "message"),
    [
        ({"nothing": "a"}, "'nothing', which is no tensor or module"),
        ({"b": "nothing"}, "to 'nothing.weight', but like has no such tensor"),
        ({"b.weight": "c.bias"}, "of the same shape"),
        ({"b": "b"}, "to itself"),
        ({"a": "b"}, "params has other values"),
    ],
)
def test_a_bad_tie_is_named(advice, tied, message):
    like = {"a.weight": OLD, "b.weight": OLD, "c.bias": OLD[0]}
    advice(message, {"a.weight": NEW}, like, tied=tied, frozen="*")


def test_tied_must_be_a_dict(export):
    with pytest.raises(TypeError, match="^tied is .*Pass a dict"):
        export({EMBED: NEW}, BOTH, tied=[LM_HEAD])


def test_a_named_tie_needs_no_equal_values_and_may_be_a_chain(export):
    like = {"a.weight": OLD, "b.weight": OTHER, "c.weight": HEAD}
    result, _ = export({"a.weight": NEW}, like, tied={"module.c.weight": "b.weight", "b": "a"})
    assert_same_bits(result, dict.fromkeys(like, NEW))


OWN_HEAD = {"model/embed_tokens/embedding": OLD, "lm_head/kernel": OLD.T}


@pytest.mark.parametrize(
    "convert", [None, lambda x: dict(zip(OWN_HEAD, (x[EMBED], x[LM_HEAD].T), strict=True))]
)
def test_a_head_of_its_own_is_loaded_from_the_embedding_of_a_tied_folder(tmp_path, convert):
    shapes = {name: np.zeros_like(x) for name, x in OWN_HEAD.items()}
    lay_out(tmp_path, {MODEL: {EMBED: OLD}, "config.json": LLAMA})
    assert_same_bits(load_weights(shapes, tmp_path, convert=convert), OWN_HEAD)
    for config in (UNTIED, {}):
        with refused("lm_head"):
            load_weights(shapes, lay_out(tmp_path, {"config.json": config}), convert=convert)


def test_a_rename_that_knows_only_the_stored_names_gets_the_plain_error(tmp_path):
    lay_out(tmp_path, {MODEL: {EMBED: OLD}, "config.json": LLAMA})
    convert = by_name(OWN_HEAD, rename={EMBED: "model/embed_tokens/embedding"}.__getitem__)
    with refused("Leaves without a tensor: lm_head/kernel"):
        load_weights(OWN_HEAD, tmp_path, convert=convert)
    assert "The leaf lm_head/kernel (7, 30) has no tensor" in convert.describe(tmp_path)


def test_the_new_head_is_in_the_index(tmp_path):
    shards = {EMBED: "model-1-of-2.safetensors", "model.norm.weight": "model-2-of-2.safetensors"}
    index = {"metadata": {"total_size": 868, "total_parameters": 217}, "weight_map": shards}
    like = lay_out(tmp_path / "like", {f"{MODEL}.index.json": index, "config.json": LLAMA})
    for (name, shard), value in zip(shards.items(), (OLD, OLD[0]), strict=True):
        lay_out(like, {shard: {name: value}})
    save_like(tmp_path / "out", {LM_HEAD: HEAD}, like=like, frozen="*")
    assert json.loads((tmp_path / f"out/{MODEL}.index.json").read_text()) == {
        "metadata": {"total_size": 868 + 840, "total_parameters": 217 + 210},
        "weight_map": shards | {LM_HEAD: shards[EMBED]},
    }
    assert_same_bits(load_file(tmp_path / "out" / shards[EMBED]), {EMBED: OLD, LM_HEAD: HEAD})


def test_the_command_ties_and_unties(command, tmp_path):
    trained = {"model": {"embed_tokens": {"embedding": NEW}}, "lm_head": {"kernel": HEAD.T}}
    manage(tmp_path / "run", lambda _: ocp.args.StandardSave({"model": trained}), [1])
    lay_out(tmp_path / "like", {MODEL: {EMBED: OLD, "copy.weight": OLD}, "config.json": LLAMA})
    arguments = "merge", "run", "--item=model", "--like=like", "--out=out"
    assert "(--tied)" in command(*arguments)
    assert "Write ALIAS=NAME" in command(*arguments, "--tied=copy")
    command(*arguments, "--tied", f"copy.weight={EMBED}")
    assert_same_bits(load_file(f"out/{MODEL}"), {EMBED: NEW, LM_HEAD: HEAD, "copy.weight": NEW})
    assert json.loads((tmp_path / "out/config.json").read_text()) == UNTIED
