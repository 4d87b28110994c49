import functools
import hashlib
import http.server
import json
import shutil
import subprocess
import sys
import threading
import time
import types

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import load_file, save_file

from relpos_jax import NoPE, pretrained
from relpos_jax.errors import InputError
from relpos_jax.models import Tokens
from relpos_jax.pretrained.files import weights_sha256
from tests.pretrained import tiny


@pytest.fixture
def copy(folders, tmp_path):
    """Gives a folder with changes to its config, or with `change` applied to its weights."""

    def make(family, change=dict, **options):
        folder = shutil.copytree(folders(family), tmp_path / family)
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | options))
        save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")
        return folder

    return make


def assert_same(model, other, **tolerance):
    assert model.arch == other.arch
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, **tolerance), model.params, other.params
    )


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("gpt2", {"model_type": "mamba"}, "architecture 'mamba' .* one of gpt2, opt"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "inverse_layer_idx is True"),
        ("gpt2", {"activation_function": "mish"}, "activation_function is 'mish'"),
        ("gpt2", {"n_head": None}, "n_head is None"),
        ("gpt2", {"quantization_config": {"bits": 4}}, "has quantization_config"),
        ("gpt2", {"n_positions": 32}, r"wpe.weight has shape \(64, 16\), .* \(32, 16\)"),
        ("gpt2", {"n_layer": 3}, r"missing: h\.2\.attn\.c_attn\.bias, .* and 6 more"),
        ("gpt2", {"tie_word_embeddings": False}, r"missing: lm_head\.weight\."),
        ("opt", {"_remove_final_layer_norm": True}, "_remove_final_layer_norm is True"),
        ("bert", {"position_embedding_type": "relative_key"}, "type is 'relative_key'"),
        ("roberta", {"is_decoder": True}, "is_decoder is True"),
        ("bart", {"decoder_layers": 1}, "decoder_layers is 1, and only 2"),
        ("t5", {"feed_forward_proj": "gated-silu"}, "feed_forward_proj is 'gated-silu'"),
    ],
)
def test_what_cannot_be_imported_is_refused_by_name(copy, family, options, message):
    with pytest.raises(InputError, match=f"Cannot import .*{family}: .*{message}"):
        pretrained.load(copy(family, **options))


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("gpt2", lambda xs: {k: x for k, x in xs.items() if "f.b" not in k}, r"missing: ln_f.bias"),
        ("gpt2", lambda xs: {k: x.astype("i1") for k, x in xs.items()}, "has dtype int8"),
        ("t5", lambda xs: xs | {"decoder.embed_tokens.weight": -xs["shared.weight"]}, "differ"),
        ("gpt2", lambda xs: xs | {"module.ln_f.bias": np.zeros(16)}, "same parameter, and differ"),
        ("gpt2", lambda xs: xs | {"h.0.ln_3.bias": np.zeros(16)}, r"no place .*: h\.0\.ln_3"),
        ("gpt2", lambda xs: xs | {"lm_head.lora_A.weight": np.zeros(16)}, "Merge any adapter"),
        ("bert", lambda xs: {k: x for k, x in xs.items() if "m.dense" not in k}, "missing: cls"),
    ],
)
def test_wrong_weights_are_refused_by_name(copy, family, change, message):
    with pytest.raises(InputError, match=message):
        pretrained.load(copy(family, change))


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", "{", "Cannot read .*config.json"),
        ("model.safetensors", None, "has no model.safetensors"),
        ("model.safetensors", "version https://git-lfs", "not a whole safetensors file"),
        ("adapter_config.json", "{}", r"holds an adapter \(adapter_config.json\)"),
        ("adapter_model.bin", "weights", r"holds an adapter \(adapter_model.bin\)"),
        ("model-00001-of-00002.safetensors", "weights", "both model.safetensors and shards"),
        ("tokenizer.json", "{}", "tokenizer.json is missing or damaged"),
    ],
)
def test_missing_and_damaged_files(copy, file, content, message):
    path = copy("gpt2") / file
    path.write_text(content) if content else path.unlink()
    with pytest.raises(InputError, match=message):
        pretrained.load(path.parent)


def test_old_names_half_precision_and_spare_weights(copy, folders, caplog):
    def old(arrays):
        arrays |= {"pooler.dense.bias": np.zeros(16), "classifier.bias": np.zeros(2)}
        return {
            name.removeprefix("bert.").replace("Norm.weight", "Norm.gamma"): x.astype(jnp.bfloat16)
            for name, x in arrays.items()
        }

    model = pretrained.load(copy("bert", old))
    assert_same(model, pretrained.load(folders("bert")), rtol=2**-8)
    assert {x.dtype.name for x in jax.tree.leaves(model.params)} == {"float32"}
    assert caplog.messages == ["These weights are not part of the language model: classifier.bias."]


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("bert", lambda xs: {k: x for k, x in xs.items() if not k.startswith("cls.")}),
        ("roberta", lambda xs: {k: x for k, x in xs.items() if not k.startswith("lm_head.")}),
        ("deberta-v2", lambda xs: xs | {"mask_predictions.classifier.bias": np.zeros(1)}),
    ],
)
def test_an_encoder_without_a_trained_head_has_all_but_logits(copy, folders, family, change):
    whole, model = pretrained.load(folders(family)), pretrained.load(copy(family, change))
    jax.tree.map(np.testing.assert_array_equal, model.params["encoder"], whole.params["encoder"])
    model, tokens = pretrained.retrofit(model, NoPE()), Tokens(np.zeros((1, 3), int))
    assert jax.eval_shape(pretrained.Model.hidden, model, tokens).shape == (1, 3, 16)
    with pytest.raises(InputError, match="without a trained masked-language head"):
        jax.eval_shape(pretrained.Model.logits, model, tokens)


TIED = {
    "gpt2": ("transformer.wte.weight", "lm_head.weight"),
    "opt": ("model.decoder.embed_tokens.weight", "lm_head.weight"),
    "bert": ("bert.embeddings.word_embeddings.weight", "cls.predictions.decoder.weight"),
    "roberta": ("roberta.embeddings.word_embeddings.weight", "lm_head.decoder.weight"),
    "bart": ("model.shared.weight", "lm_head.weight"),
    "t5": ("shared.weight", "lm_head.weight"),
}


@pytest.mark.parametrize("family", TIED)
def test_a_tied_table_may_be_stored_for_the_logits_alone_and_under_wrappers(copy, folders, family):
    def wrapped(arrays):
        arrays[TIED[family][1]] = arrays.pop(TIED[family][0])
        return {
            "_orig_mod.module." + name.replace(".1.", ".1._checkpoint_wrapped_module.", 1): x
            for name, x in arrays.items()
        }

    assert_same(pretrained.load(copy(family, wrapped)), pretrained.load(folders(family)))


def test_an_untied_table_for_the_logits_does_not_stand_in_for_the_inputs(copy):
    def renamed(arrays):
        return {name.replace("transformer.wte", "lm_head"): x for name, x in arrays.items()}

    with pytest.raises(InputError, match=r"missing: wte\.weight"):
        pretrained.load(copy("gpt2", renamed, tie_word_embeddings=False))


def test_a_tokenizer_is_needed_only_for_text_and_may_be_two_files(copy):
    folder = copy("opt")
    vocab = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    (folder / "tokenizer.json").unlink()
    with pytest.raises(InputError, match="without a tokenizer"):
        pretrained.load(folder).tokenizer.encode(["a"])

    (folder / "vocab.json").write_text(json.dumps(vocab | {"Ġa": 260, "aa": tiny.VOCAB}))
    (folder / "merges.txt").write_text("#version: 0.2\nĠ a\na a\n", encoding="utf-8")
    tokenizer = pretrained.load(folder).tokenizer
    end, a, b = vocab["</s>"], vocab["a"], vocab["b"]
    assert tokenizer.frame(["b a"], ["a</s>"]) == ([[end, b, 260, end, a, end]], [[0] * 6])
    assert tokenizer.decode(tokenizer.encode(["é  a"])[0]) == "é  a"
    with pytest.raises(InputError, match="token 'aa', with id 264"):
        tokenizer.encode(["aa"])
    with pytest.raises(InputError, match="one string"):
        tokenizer.encode("a")


def test_inputs_are_checked(folders):
    model, ids = pretrained.load(folders("gpt2")), np.zeros((1, 2), int)
    for inputs, message in [
        ((Tokens(ids), Tokens(ids)), "kind is causal; leave out target"),
        ((Tokens(ids, type_ids=ids + 1),), "type_ids holds 1"),
        ((Tokens(ids, gate=np.ones(3)),), r"gate has shape \(3,\)"),
        ((Tokens(np.zeros((1, 65), int)),), "positions for 64 tokens"),
    ]:
        with pytest.raises(InputError, match=message):
            jax.eval_shape(lambda model, inputs=inputs: model.logits(*inputs), model)


@pytest.fixture
def hub(copy, tmp_path, monkeypatch):
    """A hub on loopback, with one model, lab/tiny@v2. `broken` maps files to their faults."""
    state = types.SimpleNamespace(folder=copy("gpt2"), broken={}, mirror=False)

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            repository, _, file = self.path.rpartition("/")
            known, path = repository == "/lab/tiny/resolve/v2", state.folder / file
            body = path.read_bytes() if known and path.exists() else b""
            self.send_response(200 if body else 404)
            if not body and not state.mirror:
                self.send_header("X-Error-Code", "EntryNotFound" if known else "RepoNotFound")
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            fault = state.broken.get(file) if self.command == "GET" else None
            if fault == "garbled":
                self.send_header("Content-Encoding", "gzip")
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)

        do_HEAD = do_GET

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    # Telemetry would go to the real hub.
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(time, "sleep", lambda _: None)  # between the client's attempts
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        local = dict(endpoint=f"http://127.0.0.1:{server.server_port}", token=False)
        download = functools.partial(huggingface_hub.hf_hub_download, **local)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        yield state
        server.shutdown()


def test_a_name_is_fetched_from_the_hub_and_then_from_the_cache(
    hub, folders, tmp_path, monkeypatch, caplog
):
    (hub.folder / "model.safetensors").rename(hub.folder / "shard")
    index = '{"weight_map": {"wte.weight": "shard"}}'
    (hub.folder / "model.safetensors.index.json").write_text(index)
    assert_same(pretrained.load("lab/tiny@v2"), pretrained.load(folders("gpt2")))
    for name in ("lab/other", str(tmp_path / "absent")):
        with pytest.raises(InputError, match=f"'{name}' is not a folder"):
            pretrained.load(name)

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert pretrained.load("lab/tiny@v2").length_limit == 64
    with pytest.raises(InputError, match=r"fetching its config\.json"):
        pretrained.load("lab/tiny@v3")

    next((tmp_path / "cache").rglob("added_tokens.json")).unlink()  # the mark of its absence
    with pytest.raises(InputError, match=r"fetching its added_tokens\.json"):
        pretrained.load("lab/tiny@v2")


def test_the_hash_of_the_weights_is_the_same_by_name_and_from_a_folder(hub):
    weights = hub.folder / "model.safetensors"
    expected = hashlib.sha256(weights.read_bytes()).hexdigest()
    assert weights_sha256("lab/tiny@v2") == weights_sha256(hub.folder) == expected

    index = {"weight_map": {"wte.weight": "first", "wpe.weight": "second"}}
    (hub.folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert weights_sha256(hub.folder) == expected  # The shards are gone, so nothing is in doubt.
    shutil.copy(weights, hub.folder / "first")
    with pytest.raises(InputError, match=r"both model\.safetensors and shards, such as first"):
        pretrained.load(hub.folder)
    second = weights.rename(hub.folder / "second")
    before = weights_sha256(hub.folder)
    second.write_bytes(b"other weights")
    assert weights_sha256(hub.folder) != before


def test_a_mirror_need_not_say_what_is_missing(hub, caplog):
    hub.mirror = True
    assert pretrained.load("lab/tiny@v2").tokenizer.encode(["a"])
    assert "out of reach" not in caplog.text
    with pytest.raises(InputError, match="'lab/other' is not a folder"):
        pretrained.load("lab/other")


@pytest.mark.parametrize(
    ("file", "fault"),
    [
        ("config.json", "cut"),
        ("model.safetensors", "cut"),
        ("model.safetensors", "garbled"),
        ("tokenizer.json", "cut"),
        ("added_tokens.json", "cut"),
    ],
)
def test_a_download_that_breaks_off_is_a_short_message_and_can_be_repeated(
    hub, folders, file, fault
):
    (hub.folder / "added_tokens.json").write_text('{"<turn>": 257}')
    hub.broken[file] = fault
    with pytest.raises(InputError, match=f"fetching its {file} .* try again") as caught:
        pretrained.load("lab/tiny@v2")
    assert len(str(caught.value)) < 500 and "\n" not in str(caught.value)
    hub.broken.clear()
    model = pretrained.load("lab/tiny@v2")
    assert_same(model, pretrained.load(folders("gpt2")))
    assert model.tokenizer.encode(["<turn>"]) == [[257]]


def test_shards_must_all_be_there(copy):
    folder = copy("gpt2")
    (folder / "model.safetensors").unlink()
    for index, message in [
        ({}, "has no weight_map"),
        ({"weight_map": {"a": "b"}}, "lacks b, which"),
    ]:
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        with pytest.raises(InputError, match=message):
            pretrained.load(folder)


@pytest.mark.slow
def test_neither_torch_nor_transformers_is_imported(folders):
    code = (
        "import sys, relpos_jax as rp; rp.pretrained.load(sys.argv[1]).tokenizer.encode(['a']);"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, folders("gpt2")], check=True)
