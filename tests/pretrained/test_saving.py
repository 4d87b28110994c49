"""Saved models, opened here and in transformers."""

import dataclasses
import importlib
import json
import random
import sys

import jax
import numpy as np
import pytest

import relpos_jax as rp
from relpos_jax import pretrained
from relpos_jax.data.vocabulary import Vocabulary
from relpos_jax.data.words import Words
from relpos_jax.errors import InputError
from relpos_jax.models import Architecture, Conventions, Tokens
from relpos_jax.pretrained import tokenizer
from relpos_jax.pretrained.model import param_shapes
from tests.pretrained import hub, tiny

IDS = np.random.default_rng(0).integers(3, 10, (1, 24))
TEXTS = ["the cat sat", "  two\tblanks \n and é, which is new", "", "tattat  hatat\n\nat\n"]
LLAMA = dict(rms_norm=True, gated_mlp=True, biases=False, activation="silu")
NORMED = dict(query_key_norm=True, head_features=12)
YARN = dict(scaling="yarn", factor=4, train_length=8)
# As runs have them: the embedding is scaled, and the table is tied unless it says otherwise.
TRAINED = {
    "llama": (rp.RoPE(), LLAMA),
    "llama, untied and NTK": (rp.RoPE(scaling="ntk", factor=3), LLAMA | dict(tied=False)),
    "llama, with Crowding": (rp.RoPE(proportion=0.5) + rp.Crowding(4), LLAMA),
    "qwen3": (rp.RoPE(50, True, **YARN), LLAMA | NORMED | dict(num_kv_heads=1)),
    "mistral": (rp.Window(5) + rp.RoPE(), LLAMA),
    "smollm3": (rp.NoPE(), LLAMA),
    "smollm3, windows": (rp.PerLayer([rp.RoPE() + rp.Window(5), rp.RoPE()]), LLAMA),
    "gpt_neox": (rp.RoPE(interleaved=True, fraction=0.5), {}),
    "gpt2": (rp.Learned(32), {}),
    "opt": (rp.Learned(32), dict(norm="post", conventions=Conventions(norm_epsilon=1e-5))),
}
ONLY_OURS = {
    "shaw": (rp.RoPE() + rp.Shaw(4), LLAMA),
    "clipped": (rp.RoPE(clip=4), LLAMA),
    "post-norm": (rp.RoPE(), LLAMA | dict(norm="post")),
    "part of each head": (rp.RoPE(fraction=0.5), LLAMA),
    "no gate": (rp.RoPE(), LLAMA | dict(gated_mlp=False)),
    "alibi": (rp.ALiBi(), {}),
}


def vocabulary(kind):
    rng = random.Random(0)
    some = ["the", "cat", "sat", "on", "that", "hat", "at", "tat"]
    lines = [" ".join(rng.choices(some, k=9)) for _ in range(50)]
    if kind == "word":
        words = Words.count(" ".join(lines).split(), reserved=[tokenizer.END_OF_LINE])
        return tokenizer.learned(tokenizer.WordCodec(words))
    return tokenizer.learned(tokenizer.PieceCodec(Vocabulary.train(lines, 30, kind)))


def trained(scheme, options, kind="bpe"):
    sizes = dict(features=16, num_heads=2, num_layers=2, mlp_features=24)
    words = vocabulary(kind)
    arch, rng = Architecture(words.vocab_size, scheme, **sizes, **options), np.random.default_rng(0)
    params = jax.tree.map(
        lambda x: rng.normal(0.1, 0.4, x.shape).astype(np.float32), param_shapes("causal", arch)
    )
    return pretrained.Model(params, "causal", arch, words, 16)


def imported(folders, family):
    model = pretrained.load(folders(family))
    if family != "roberta":
        return model
    # RoBERTa's positions pass over the id 1, which must therefore be its padding.
    return model.replace(_tokenizer=dataclasses.replace(model.tokenizer, pad=1))


@jax.jit
def logits(model, ids=IDS):
    return model.logits(*[Tokens(ids)] * (1 + (model.kind == "encoder-decoder")))


@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_an_imported_model_comes_back_as_it_was(folders, tmp_path, family):
    model = imported(folders, family)
    assert model.save(tmp_path) == (None if family == "deberta-v2" else family)
    again = pretrained.load(tmp_path)
    jax.tree.map(np.testing.assert_array_equal, again.params, model.params)
    assert again.arch.position.parts == model.arch.position.parts
    assert again.train_length == model.train_length
    assert again.tokenizer.frame(TEXTS, TEXTS) == model.tokenizer.frame(TEXTS, TEXTS)
    assert again.tokenizer.special_ids == model.tokenizer.special_ids


def test_what_a_config_cannot_say_moves_into_the_weights(tmp_path):
    model = trained(*TRAINED["qwen3"])
    assert model.save(tmp_path) == "qwen3"
    again = pretrained.load(tmp_path)
    np.testing.assert_allclose(logits(again), logits(model), atol=1e-4)
    assert again.arch.tied
    assert json.loads((tmp_path / "config.json").read_text())["max_position_embeddings"] == 4 * 8
    assert again.tokenizer.encode(TEXTS) == model.tokenizer.encode(TEXTS)


@pytest.mark.parametrize("name", ONLY_OURS)
def test_an_architecture_of_our_own_is_not_saved_as_another(tmp_path, name):
    model = trained(*ONLY_OURS[name])
    assert model.save(tmp_path) is None
    again = pretrained.load(tmp_path)
    assert (again.arch, again.train_length) == (model.arch, 16)
    jax.tree.map(np.testing.assert_array_equal, again.params, model.params)
    assert again.tokenizer.encode(TEXTS) == model.tokenizer.encode(TEXTS)


def test_a_published_tokenizer_that_was_read_by_line_still_is(folders, tmp_path):
    model = pretrained.load(folders("llama"))
    by_line = dataclasses.replace(model.tokenizer, by_line=True)
    model.replace(_tokenizer=by_line).save(tmp_path)
    found = pretrained.load(tmp_path).tokenizer.encode(TEXTS)
    assert found == by_line.encode(TEXTS) != model.tokenizer.encode(TEXTS)


def test_a_faded_model_without_a_tokenizer_is_saved_without_its_table(tmp_path):
    model = trained(rp.Learned(32) + rp.Shaw(4), {}).replace(_tokenizer=None)
    pretrained.faded(model).save(tmp_path)
    again = pretrained.load(tmp_path, dtype="bfloat16")
    assert again.arch.position == rp.Shaw(4) and "absolute" not in again.params["decoder"]
    assert {x.dtype.name for x in jax.tree.leaves(again)} == {"bfloat16"}


def test_nothing_is_overwritten_or_half_written(tmp_path):
    model = trained(*ONLY_OURS["shaw"])
    (tmp_path / "model.safetensors").write_text("another's")
    with pytest.raises(InputError, match="already holds model"):
        model.save(tmp_path)
    with pytest.raises(InputError, match=r"needs .*shaw"):
        model.replace(params=trained(*TRAINED["llama"]).params).save(tmp_path / "new")
    assert [x.name for x in tmp_path.rglob("*") if x.is_file()] == ["model.safetensors"]


def test_weights_of_another_model_are_refused(tmp_path):
    trained(*ONLY_OURS["shaw"]).save(tmp_path)
    described = json.loads((tmp_path / "model.json").read_text())
    described["architecture"]["position"]["scheme"] = "rope"
    (tmp_path / "model.json").write_text(json.dumps(described))
    with pytest.raises(InputError, match=r"disagree about .*shaw"):
        pretrained.load(tmp_path)


OWN_SCHEME = """
import dataclasses
import relpos_jax as rp

@rp.schemes.register
@dataclasses.dataclass(frozen=True)
class Turned(rp.RoPE):
    name = "turned"
"""


def test_a_users_scheme_needs_consent(tmp_path, monkeypatch):
    (tmp_path / "turned_scheme.py").write_text(OWN_SCHEME)
    monkeypatch.syspath_prepend(tmp_path)
    assert (
        trained(importlib.import_module("turned_scheme").Turned(), LLAMA).save(tmp_path / "saved")
        is None
    )
    del rp.schemes.SCHEMES["turned"], sys.modules["turned_scheme"]
    with pytest.raises(InputError, match="trust_code"):
        pretrained.load(tmp_path / "saved")
    assert pretrained.load(tmp_path / "saved", trust_code=True).arch.position.name == "turned"


@pytest.mark.slow
class TestInTransformers:
    @pytest.fixture(autouse=True)
    def libraries(self):
        self.torch, self.transformers = map(pytest.importorskip, ("torch", "transformers"))

    def compare(self, model, folder, ids=IDS, tolerance=1e-4):
        model.save(folder)
        (name,) = json.loads((folder / "config.json").read_text())["architectures"]
        peer, report = getattr(self.transformers, name).from_pretrained(
            folder, output_loading_info=True
        )
        assert not any(report.values())
        names = ["input_ids", "decoder_input_ids"][: 1 + (model.kind == "encoder-decoder")]
        theirs = peer(**dict.fromkeys(names, self.torch.tensor(ids))).logits.detach().numpy()
        print(f"largest difference in logits: {np.abs(theirs - logits(model, ids)).max():.1e}")
        np.testing.assert_allclose(theirs, logits(model, ids), atol=tolerance, rtol=0)
        self.compare_ids(model, folder)
        return peer.config.model_type

    def compare_ids(self, model, folder):
        theirs = self.transformers.AutoTokenizer.from_pretrained(folder)
        assert theirs(TEXTS).input_ids == model.tokenizer.frame(TEXTS)[0]
        ids = model.tokenizer.encode(["the cat\n\nsat on"])[0]
        assert theirs.decode(ids) == model.tokenizer.decode(ids)
        assert theirs.eos_token_id == model.tokenizer.eos

    @pytest.mark.parametrize("name", TRAINED)
    def test_trained(self, tmp_path, name):
        assert self.compare(trained(*TRAINED[name]), tmp_path) == name.split(",")[0]

    @pytest.mark.parametrize(
        "family", [x for x in tiny.CONFIGS if x not in (*TRAINED, "deberta-v2")]
    )
    def test_imported(self, folders, tmp_path, family):
        assert self.compare(imported(folders, family), tmp_path) == family

    @pytest.mark.parametrize("kind", ["word", "char", "unigram"])
    def test_vocabularies(self, tmp_path, kind):
        (model := trained(*TRAINED["llama"], kind)).save(tmp_path)
        self.compare_ids(model, tmp_path)

    def test_extended_smollm2(self, tmp_path):
        with hub.needed():
            model = pretrained.load("HuggingFaceTB/SmolLM2-135M-Instruct")
        ids = np.array(model.tokenizer.encode([__doc__ * 8]))
        extended = pretrained.extend(model, scaling="yarn", factor=4)
        assert self.compare(extended, tmp_path, ids, 1e-3) == "llama"
        again = pretrained.load(tmp_path).tokenizer
        assert again.chat_template == model.tokenizer.chat_template

    def test_refusal(self, tmp_path):
        trained(*ONLY_OURS["shaw"]).save(tmp_path)
        with pytest.raises(ValueError, match="does not recognize this architecture"):
            self.transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        with pytest.raises(OSError, match="no file named"):
            self.transformers.LlamaForCausalLM.from_pretrained(tmp_path)
