import json
import math

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

from relpos_jax import models, training
from relpos_jax.tasks.language_model import contexts
from relpos_jax.training.devices import RowParallel
from tests.tasks.language_model.toy import configure, make_task


def random_params(task):
    generator, shapes = np.random.default_rng(0), jax.eval_shape(task.init, jax.random.key(0))
    return jax.tree.map(lambda x: generator.normal(0, 0.7, x.shape).astype("f"), shapes)


def tokens_of(folder, split):
    words = json.loads((folder / "run/vocabulary.json").read_text())["words"]
    text = (folder / split).read_text().replace("\n", " <eos> ") + " <eos>"
    return [words.index(word) for word in text.split()]


def literal_losses(apply, params, tokens, segment, memory, rows):
    """Scores each token in a pass of its own, with no memory, over just what it may see.

    That is exact for one layer, or for a memory that holds the whole row.
    """
    inputs = [tokens[-1], *tokens]
    per_row = math.ceil(len(tokens) / (rows * segment)) * segment
    ids, positions = np.zeros((2, 64, 32), np.int32)
    ends = []
    for t in range(len(tokens)):
        seen = range(max(t - t % per_row, t - t % segment - memory), t + 1)
        ids[t, : len(seen)] = [inputs[i] for i in seen]
        positions[t, : len(seen)] = [i % segment for i in seen]
        ends.append(len(seen) - 1)
    logits = np.asarray(apply(params, ids, positions), float)
    return np.array([-log_softmax(logits[t, end])[tokens[t]] for t, end in enumerate(ends)])


def check_against_literal(folder, devices=1, restart=False, **overrides):
    task = make_task(folder, **overrides)
    task.prepare()
    params = random_params(task)
    results = task.test(params, RowParallel(jax.devices()[:devices]))

    @jax.jit
    def apply(params, ids, positions):
        tokens = models.Tokens(ids, positions=positions if restart else None)
        return task.model.apply({"params": params}, tokens)

    for split, prefix in [("valid", "valid_"), ("test", "")]:
        tokens, stored = tokens_of(folder, split), np.load(folder / f"run/{split}.losses.npz")
        assert stored["tokens"].tolist() == tokens and results[f"{prefix}tokens"] == len(tokens)
        for name, context in results["contexts"].items():
            if (found := results[f"{prefix}perplexity_{name}"]) is not None:
                expected = literal_losses(apply, params, tokens, **context, rows=2)
                np.testing.assert_allclose(stored[name], expected, atol=1e-4)
                assert found == pytest.approx(math.exp(expected.mean()), rel=1e-5)
        assert results[f"{prefix}perplexity"] == results[f"{prefix}perplexity_memory_1x"]
    return task, results


def test_perplexity_is_the_literal_one_in_every_context(tmp_path):
    _, results = check_against_literal(tmp_path)
    assert len({results[f"perplexity_{name}"] for name in results["contexts"]} - {None}) == 4
    assert results["notes"] == []


def test_absolute_positions_restart_and_a_short_table_gives_no_number(tmp_path):
    overrides = {"position.scheme": "learned", "position.learned.max_length": 5}
    task, results = check_against_literal(tmp_path, restart=True, **overrides)
    missing = [name for name, value in results.items() if value is None]
    assert missing == ["valid_perplexity_no_memory_2x", "perplexity_no_memory_2x"]
    summary = task.summary(results)
    assert "no perplexity for no_memory_2x: the scheme has positions for 5 tokens" in summary
    assert contexts.RESTARTS in summary


@pytest.mark.slow
def test_a_long_memory_in_a_deep_model_on_four_devices_is_full_attention(tmp_path):
    overrides = {"position.scheme": "xl", "model.num_layers": 2, "data.memory_length": 30}
    check_against_literal(tmp_path, 4, **overrides, **{"evaluation.contexts": "1"})


def test_training_remembers_the_step_before(tmp_path):
    task = make_task(tmp_path, **{"model.dropout": 0.0, "data.memory_length": 3})
    task.prepare()
    params, batches = random_params(task), task.batches(7)
    first, second = next(batches), next(batches)

    @jax.jit
    def both(params):
        _, _, carry = task.loss(params, first, task.initial_carry(), None)
        joined = models.Tokens(np.hstack([first["inputs"], second["inputs"]]))
        logits = task.model.apply({"params": params}, joined)
        return task.loss(params, second, carry, None)[:2], logits[:, 3:]

    (total, weight), logits = jax.device_get(both(params))
    expected = -np.take_along_axis(log_softmax(logits, -1), second["targets"][..., None], -1)
    assert (total, weight) == pytest.approx((expected.sum(), 9), rel=1e-5)


@pytest.mark.slow
def test_the_memory_survives_a_resume_exactly_and_a_change_of_devices(tmp_path):
    def train(name, steps, devices, parallel="jit"):
        config = configure(tmp_path, **{"evaluation.contexts": "1", "optimizer.warmup_steps": 1})
        config.train.update(steps=steps, log_every=1, parallel=parallel)
        tracked, devices = [], jax.devices()[:devices]
        run = training.train(config, tmp_path / name, devices=devices, callback=tracked.append)
        rows = (tmp_path / name / "metrics.jsonl").read_text().splitlines()
        assert tracked == list(map(json.loads, rows[0 if name == "whole" else -2 :]))
        return [json.loads(row)["loss"] for row in rows], run.results["perplexity"]

    losses, perplexity = train("whole", 6, 1)
    train("resumed", 2, 1)
    assert train("resumed", 4, 1)[0] == losses[:4]
    # Three rows on four devices, so that one row is filler.
    moved, moved_perplexity = train("resumed", 6, 4, "pmap")
    assert [*moved, moved_perplexity] == pytest.approx([*losses, perplexity], rel=1e-4)
    (tmp_path / "train").unlink()
    assert training.open_run(tmp_path / "resumed").params["embedding"]["table"].shape == (9, 8)
