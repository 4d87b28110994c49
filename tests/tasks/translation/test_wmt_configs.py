"""The WMT configs against section 4.1 and Tables 1 to 3 of Shaw et al. 2018."""

import jax
import pytest
from etils import epath

from relpos_jax import config as configs
from relpos_jax.config import fields
from relpos_jax.sweeps import plan
from relpos_jax.tasks.translation import Translation
from relpos_jax.training.optimizer import schedule

# width, heads, feed-forward, dropout, clip, tables per head, steps, checkpoints averaged, target
PAPER = {
    "wmt_base": (512, 8, 1024, 0.1, 16, True, 100_000, 1, "de"),
    "wmt_base_enfr": (512, 8, 1024, 0.1, 16, True, 100_000, 1, "fr"),
    "wmt_big": (1024, 16, 4096, 0.3, 8, False, 300_000, 20, "de"),
    "wmt_big_enfr": (1024, 16, 4096, 0.1, 8, False, 300_000, 20, "fr"),
}
ABSOLUTE = {"position.scheme": "sinusoidal"}


@pytest.mark.parametrize("name", PAPER)
def test_the_settings_are_the_papers(name):
    config = configs.load(name)
    model, shaw, train, data = config.model, config.position.shaw, config.train, config.data
    sizes = (model.features, model.num_heads, model.mlp_features, model.dropout)
    rest = (shaw.clip, shaw.per_head, train.steps, train.average_last, data.target)
    assert (*sizes, *rest) == PAPER[name]
    assert (model.num_layers, model.norm, model.attention_dropout) == (6, "post", 0)
    assert train.select == ("average" if "big" in name else "last")
    assert config.position.scheme == "shaw"
    assert (shaw["keys"], shaw["values"], shaw.share_layers) == (True, True, False)
    assert (data.corpus, data.source, data.vocab_size) == ("wmt14", "en", 32_768)
    assert 25_000 < data.batch_tokens <= 8 * 4096
    assert (config.decode.beam_size, config.decode.alpha, train.label_smoothing) == (4, 0.6, 0.1)
    adam = config.optimizer
    assert (adam.name, adam.beta1, adam.beta2, adam.epsilon) == ("adam", 0.9, 0.98, 1e-9)
    assert adam.clip_norm == adam.weight_decay == 0
    for step in (1, 3999, 4000, 4001, train.steps):
        expected = model.features**-0.5 * min(step**-0.5, step * 4000**-1.5)
        assert schedule(config)(step - 1) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "overrides", "table", "count"),
    [
        ("wmt_base", {}, 33 * 8 * 64, 48_726_016),
        ("wmt_base", ABSOLUTE, 0, 48_320_512),
        ("wmt_big", {}, 17 * 64, 209_937_920),
        ("wmt_big", ABSOLUTE, 0, 209_911_808),
    ],
)
def test_parameter_counts_and_batch_shapes_need_no_data(tmp_path, name, overrides, table, count):
    task = Translation(configs.load(name, overrides), epath.Path(tmp_path))
    (batch,) = task.sketch()
    assert {array.shape for array in batch.values()} == {(104, 256)}
    params = jax.eval_shape(task.init, jax.random.key(0))

    width, _, inner = PAPER[name][:3]
    attention, norm = 4 * (width * width + width), 2 * width
    encoder_layer = attention + 2 * width * inner + inner + width + 2 * norm + 2 * table
    decoder_layer = encoder_layer + attention + norm
    by_hand = 32_768 * width + 6 * (encoder_layer + decoder_layer)
    assert sum(x.size for x in jax.tree.leaves(params)) == by_hand == count


def variants(monkeypatch, name):
    monkeypatch.setattr(plan, "_rehearse", lambda config: None)
    return {v.runs["0"]: v.published for v in plan.expand(f"sweeps/{name}", {}, None).variants}


def identity(name, overrides):
    return fields.identity(configs.load(name, overrides))


@pytest.mark.parametrize(
    ("name", "scores"),
    [("wmt_base", [26.5, 26.8, 38.2, 38.7]), ("wmt_big", [27.9, 29.2, 41.2, 41.5])],
)
def test_table_1_runs_the_four_configs_with_and_without_relative_positions(
    monkeypatch, name, scores
):
    runs = [identity(n, changes) for n in (name, f"{name}_enfr") for changes in (ABSOLUTE, {})]
    assert variants(monkeypatch, name) == dict(zip(runs, scores, strict=True))


def test_tables_2_and_3_are_scored_on_newstest2013(monkeypatch):
    def run(field, value):
        return identity("wmt_base", {"data.corpus": "wmt14_dev", f"position.{field}": value})

    table = zip([0, 1, 2, 4, 16, 64, 256], [12.5, 25.5, 25.8, 25.9, 25.8, 25.9, 25.8], strict=True)
    assert variants(monkeypatch, "wmt_clipping") == {run("shaw.clip", k): x for k, x in table}
    assert variants(monkeypatch, "wmt_key_value") == {
        run("scheme", "shaw"): 25.8,
        run("shaw.values", False): 25.8,
        run("shaw.keys", False): 25.3,
        run("scheme", "none"): 12.5,
    }
