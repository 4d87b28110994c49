"""Naming, adding and registering schemes, and refusing bad options."""

import dataclasses
import json
import pickle
import re
from pathlib import Path

import jax
import numpy as np
import pytest

import relpos_jax as rp
from relpos_jax.core.backends import blockwise
from relpos_jax.runs import code
from relpos_jax.schemes import SCHEMES, default_options, from_config, register
from relpos_jax.schemes.table import names_in, to_config
from tests.conformance import assert_close, check, operands, override

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("name", list(SCHEMES))
def test_a_scheme_is_a_value_that_survives_a_config_file(name):
    scheme = from_config({"scheme": name, **json.loads(json.dumps(default_options()))})
    assert len({scheme, SCHEMES[name](), pickle.loads(pickle.dumps(scheme))}) == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        scheme.share_layers = True


@pytest.mark.parametrize("name", list(SCHEMES))
def test_the_docs_name_each_scheme_and_option(name):
    reference = (DOCS / "reference/configs.md").read_text()
    (row,) = re.findall(rf"(?m)^- `{name}`, \[.*", reference)
    assert re.findall(r"`(\w+)=", row.partition("Options:")[2]) == list(
        default_options().get(name, {})
    )


def test_options_come_from_under_each_name():
    config = {"scheme": "rope + shaw", "shaw": {"clip": [3, 1]}, "rope": {"interleaved": True}}
    assert from_config(config) == rp.RoPE(interleaved=True) + rp.Shaw((3, 1))


def test_options_in_brackets_hold_for_one_part_and_any_scheme_has_a_config():
    spelled = "rope(base=1e+6, pair_axes=(0, 1)) + window(size=[4, 2]), rope + shaw, none"
    config = {"scheme": spelled, "rope": {"base": 50.0, "interleaved": True}}
    first = rp.RoPE(1e6, True, pair_axes=(0, 1)) + rp.Window((4, 2))
    scheme = rp.PerLayer([first, rp.RoPE(50.0, True) + rp.Shaw(), rp.NoPE()])
    assert from_config(config) == scheme
    assert from_config(json.loads(json.dumps(to_config(scheme)))) == scheme
    assert names_in(config) == {"rope": set(), "window": {"size"}, "shaw": set(), "none": set()}


def test_adding_a_part_leaves_the_parameters_of_the_others_alone():
    short, long = rp.Sinusoidal() + rp.Shaw(2), rp.Graph(5) + rp.ALiBi() + rp.Shaw(2)
    before, after = jax.jit(lambda key: [s.init(key, 2, 4) for s in (short, long)])(
        jax.random.key(0)
    )
    assert set(before) == {"shaw"} and set(after) == {"graph", "shaw"}
    assert_close(after["shaw"], before["shaw"], 0)
    assert not np.allclose(after["graph"]["keys"], after["shaw"]["keys"])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: rp.Shaw(-1), "clip is -1"),
        (lambda: rp.Shaw(2.0), "clip is 2.0"),
        (lambda: rp.Shaw((1, 2, 3)), r"clip is \(1, 2, 3\)"),
        (lambda: rp.Shaw(4, 8), "keys is 8"),
        (lambda: rp.Shaw(4, values="false"), "values is 'false'"),
        (lambda: rp.Shaw(4, initializer="xavier"), "initializer is 'xavier'; choose from glorot"),
        (lambda: rp.Graph(0), "num_labels is 0"),
        (lambda: rp.T5Bias(2), "num_buckets is 2"),
        (lambda: rp.T5Bias(32, 8), "max_distance is 8"),
        (lambda: rp.TransformerXL(0), "clamp is 0"),
        (lambda: rp.RoPE("1e4"), "base is '1e4'"),
        (lambda: rp.RoPE(10000, 0.5), "interleaved is 0.5"),
        (lambda: rp.RoPE(fraction=1.5), "fraction is 1.5"),
        (lambda: rp.RoPE(factor=2), "factor is 2, but scaling is 'none'"),
        (lambda: rp.RoPE(scaling="linear", factor=0.5), "factor is 0.5"),
        (lambda: rp.RoPE(scaling="yarn", factor=2), "train_length is None"),
        (lambda: rp.RoPE(beta_fast=1, beta_slow=32), "beta_fast is 1"),
        (lambda: rp.RoPE(fraction=0.5).frequencies(6), "head_dim 6 is 3"),
        (lambda: rp.Sinusoidal("halves"), "convention is 'halves'"),
        (lambda: rp.Learned(0), "max_length is 0"),
        (lambda: rp.SHAPE(-1), "max_offset is -1"),
        (lambda: rp.RandomPositions(8), "max_position is 8"),
        (lambda: rp.RoPE(clip=2) + rp.AxialRoPE(), "clipped rotation beside another"),
        (lambda: rp.LogScale(512, slope=0.4, shrink=True), "give at most 0.160"),
        (lambda: rp.Window(0), "size is 0"),
        (lambda: rp.Inkling(0), "is 0"),
        (lambda: rp.RoPE(proportion=2), "proportion is 2"),
        (lambda: rp.RoPE(scaling="llama3", factor=2), "train_length is None"),
        (lambda: rp.RoPE(scaling="hope", train_length=8, factor=2), "scaling is 'hope'"),
        (lambda: rp.RoPE(attention_factor=2), "attention_factor is 2, but scaling is 'none'"),
        (lambda: rp.RoPE(scaling="longrope", train_length=8), "give a short_factor"),
        (lambda: rp.RoPE(pair_axes=3), "pair_axes is 3"),
        (lambda: rp.RoPE(pair_axes=(0, 1), clip=4), "one axis"),
        (lambda: rp.RoPE(pair_frequencies=(1, float("nan"))), "pair_frequencies is nan"),
        (lambda: rp.RoPE.multimodal((1, 2)).frequencies(8), "has 3 entries; give 4"),
        (lambda: rp.GridBias(4, 4, -1), "prefix is -1"),
        (lambda: from_config({"scheme": "rope(5e5)"}), "give options by name"),
        (lambda: from_config({"scheme": "rope(base=2, none"}), "give options by name"),
        (lambda: from_config({"scheme": "rope(bas=2)"}), "'bas'; choose from base"),
        (lambda: rp.Shaw(1) + rp.Shaw(2), "'shaw' occurs twice"),
        (lambda: rp.Learned(8) + rp.SHAPE(8), "raise its max_length"),
        (lambda: from_config({"scheme": "shaw+rop"}), "unknown scheme 'rop'; choose from none"),
        (lambda: from_config({"scheme": "shaw", "shaw": {"clip": -1}}), "position.shaw: clip"),
        (lambda: from_config({"scheme": "shaw", "shaw": {"klip": 1}}), "'klip'; choose from clip"),
    ],
)
def test_a_bad_option_is_named(make, message):
    with pytest.raises(rp.InputError, match=message):
        make()


def test_register_refuses_an_inherited_name_and_a_field_without_a_default():
    @dataclasses.dataclass(frozen=True)
    class Mine(rp.Shaw):
        pass

    @dataclasses.dataclass(frozen=True)
    class Band(rp.Scheme):
        name = "band"
        width: int

    with pytest.raises(rp.InputError, match="'shaw' belongs to Shaw"):
        register(Mine)
    with pytest.raises(rp.InputError, match="Band cannot be registered"):
        register(Band)


def test_a_name_that_the_package_has_may_be_taken_but_not_for_a_run_that_meant_ours(caplog):
    @register
    @dataclasses.dataclass(frozen=True)
    class Mine(rp.Scheme):
        name = "window"
        width: int = 3

    assert from_config({"scheme": "window", **default_options()}) == Mine()
    assert "not rp.Window" in caplog.text
    with pytest.raises(rp.InputError, match="your own has taken that name"):
        code.load_schemes({"scheme": "rope+window"}, {})


@pytest.mark.slow
@pytest.mark.parametrize("implementation", ["dense", "blockwise"])
def test_the_scheme_that_the_docs_add_is_the_literal_formula(implementation, monkeypatch):
    override(monkeypatch, blockwise, "TILE", 8)
    cells = json.loads((DOCS / "tutorial.ipynb").read_text())["cells"]
    (example,) = (x["source"] for x in cells if x["source"][0] == "%%writefile kerple.py\n")
    exec("".join(example[1:]), {"__name__": __name__})
    scheme = from_config({"scheme": "kerple+shaw", "shaw": {"clip": 2}})
    arrays = operands(scheme, 2, 13, 21, 3, 4)
    arrays["params"]["kerple"] = {"a": np.float32([0.3, 0.9, -1]), "p": np.float32([1.5, -1, 0.4])}
    ids = np.array([[1] * 12 + [2] * 9, [0] * 4 + [1] * 17])
    _, gradients = check(scheme, arrays, implementation, causal=True, kv_segment_ids=ids)
    assert all(np.all(x != 0) for x in gradients["params"]["kerple"].values())
