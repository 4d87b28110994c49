import jax
import numpy as np
import pytest

import relpos_jax as rp
from relpos_jax import models, pretrained
from relpos_jax.errors import InputError
from relpos_jax.models import Tokens
from tests.pretrained import tiny

logits = jax.jit(pretrained.Model.logits)


def test_every_rope_changes_and_nothing_else(folders):
    for family, expected in {
        "llama": lambda rope: rope,
        "qwen2": lambda rope: rp.PerLayer([rope, rope + rp.Window(5)]),
        "smollm3": lambda rope: rp.PerLayer([rope, rp.NoPE()]),
    }.items():
        model = pretrained.load(folders(family))
        extended = pretrained.extend(model, clip=9)
        assert extended.arch.position == expected(
            rp.RoPE(2e6 if family == "smollm3" else 1e4, clip=9)
        )
        assert extended.params is model.params and extended.tokenizer is model.tokenizer


def test_yarn_is_what_a_config_would_ask_for(folders, tmp_path):
    model = pretrained.load(folders("gpt_neox"))
    scaled = pretrained.load(
        tiny.write(tmp_path, "gpt_neox", rope_scaling={"type": "yarn", "factor": 4})
    )
    assert pretrained.extend(model, scaling="yarn", factor=4).arch == scaled.arch
    assert pretrained.extend(scaled, scaling="none").arch.position.factor == 1


@pytest.mark.parametrize("options", [{"factor": 2}, {"scaling": "yarn", "factor": 2}])
def test_a_scaling_in_any_layer_is_not_replaced(tmp_path, options):
    scaling = {"rope_type": "linear", "factor": 8}
    model = pretrained.load(tiny.write(tmp_path, "gemma3_text", rope_scaling=scaling))
    with pytest.raises(InputError, match="a scaling of its own, 'linear' by 8"):
        pretrained.extend(model, **options)
    layers = pretrained.extend(model, clip=9).arch.position.schemes
    assert [(x.parts[0].factor, x.parts[0].clip) for x in layers] == [(1, 9), (8, 9)]


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("bloom", {"clip": 4}, r"ALiBi\(\), which has no RoPE"),
        ("llama", {"window": 4}, "option of RoPE is 'window'"),
        ("llama", {"scaling": "ntk"}, "with no factor"),
        ("llama", {"factor": 2}, "choose a scaling"),
        ("llama", {"clip": 0}, "clip is 0"),
    ],
)
def test_refusals(folders, family, options, message):
    with pytest.raises(InputError, match=message):
        pretrained.extend(pretrained.load(folders(family)), **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"), [("qwen2", {"clip": 3}), ("gpt_neox", {"scaling": "yarn", "factor": 8})]
)
def test_cached_generation_follows_it(folders, family, options):
    original = pretrained.load(folders(family))
    prompt = np.arange(10, 24).reshape(2, 7)

    @jax.jit
    def generate(model):
        return models.generate(
            model.module, {"params": model.params}, Tokens(prompt), max_length=20
        )

    written = generate(model := pretrained.extend(original, **options))
    whole = Tokens(np.hstack([prompt, written]))
    np.testing.assert_array_equal(logits(model, whole)[:, 6:-1].argmax(-1), written)
    assert (logits(original, whole)[:, 6:-1].argmax(-1) != written).any()
