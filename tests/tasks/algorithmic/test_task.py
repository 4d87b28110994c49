import itertools
import json

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

from relpos_jax import config as configs
from relpos_jax import models, training
from relpos_jax.errors import InputError
from relpos_jax.sweeps import plan
from relpos_jax.tasks.algorithmic import Algorithmic, Example, examples, outputs, problems
from relpos_jax.training.devices import RowParallel
from tests.conformance import random_like
from tests.tasks.algorithmic import toy

ONE_DEVICE = jax.devices()[:1]


def reader(task, params):
    """The logits after each token of one sequence, with no cache, batch or segments."""
    apply = jax.jit(lambda params, ids: task.model.apply({"params": params}, models.Tokens(ids)))

    def read(tokens):
        ids = np.pad(task.words.encode(tokens), (0, 32 - len(tokens)))
        return np.asarray(apply(params, ids[None]))[0, : len(tokens)]

    return read


def test_the_loss_is_on_the_target_alone(tmp_path):
    task = toy.make_task(tmp_path, **{"data.scratchpad": "o", "model.num_layers": 1})
    params = random_like(jax.eval_shape(task.init, jax.random.key(0)))
    read, losses = reader(task, params), []
    for _, example in problems.draw(task.config.data, "valid"):
        tokens = examples.spell(example, "o").split()
        scores, ids = log_softmax(read(tokens), axis=-1), task.words.encode(tokens)
        losses += [-scores[i, ids[i + 1]] for i in range(tokens.index("<sep>"), len(ids) - 1)]
    # Eleven examples in batches of eight.
    scores = task.validate(params, RowParallel(ONE_DEVICE))
    assert scores == {"loss": pytest.approx(np.mean(losses), rel=1e-5), "whole_target": 0}


def test_batches_hold_only_seen_lengths_and_resume(tmp_path):
    task = toy.make_task(tmp_path, **{"data.buckets": 2})
    batches = [batch["ids"] for batch in itertools.islice(task.batches(0), 20)]
    assert len({ids.shape for ids in batches}) == 2
    assert set(np.concatenate([(ids > 0).sum(1) for ids in batches])) - {0} == {5, 6, 7}
    np.testing.assert_array_equal(next(task.batches(13))["ids"], batches[13])


def reserved(rng, length):
    return Example("p", "<eos>")


def untyped(rng, length):
    return Example("p", length)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data.problem": "cpy"}, "choose from copy, .* scan"),
        ({"data.problem": "absent:f"}, "Cannot import"),
        ({"data.problem": "math:pi"}, "must be a function"),
        ({"data.problem": f"{__name__}:reserved"}, "are reserved"),
        ({"data.problem": f"{__name__}:untyped"}, "with two strings"),
        ({"data.problem": "lego"}, "2 to 52 variables, but 1"),
        ({"data.problem": "copy", "data.scratchpad": "o"}, "has no steps"),
        ({"data.scratchpad": "v"}, "no steps with those parts"),
        ({"data.scratchpad": "oc"}, "icovr in that order"),
        ({"data.test_length": 3}, "data.test_length is 3"),
        ({"data.valid_length": 3}, "above data.train_length, 3, and under the test's"),
        ({"data.valid_length": 40}, "above data.train_length, 3, and under the test's"),
        ({"data.test_examples": 2}, "data.test_examples is 2"),
        ({"data.vocab_size": 5}, "has 7 tokens"),
        ({"position.scheme": "graph"}, "needs edges"),
        # Room for training, but not for the test.
        ({"position.scheme": "learned", "position.learned.max_length": 7}, "but 8 are needed"),
    ],
)
def test_bad_settings_are_refused_before_training(tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        toy.make_task(tmp_path, **overrides)


def test_another_seed_gives_other_training_data(tmp_path):
    first, second = (toy.make_task(tmp_path, **{"data.seed": seed}) for seed in (0, 1))
    assert first.fingerprints()["train"] != second.fingerprints()["train"]


def test_the_test_data_s_digest_ignores_only_the_scratchpad(tmp_path):
    changes = [
        {},
        {"data.scratchpad": "o"},
        {"data.problem": "copy"},
        {"data.problem": "copy_twice"},
    ]
    tasks = [toy.make_task(tmp_path / str(i), **own) for i, own in enumerate(changes)]
    bare, working, copy, twice = (task.fingerprints()["test"]["sha256"] for task in tasks)
    assert bare == working != copy != twice


def test_the_paper_s_model_has_its_size(tmp_path):
    task = Algorithmic(configs.load("length_paper", {"model.num_layers": 1}), tmp_path)
    shapes = jax.eval_shape(task.init, jax.random.key(0))
    one, layer = (
        sum(x.size for x in jax.tree.leaves(tree))
        for tree in (shapes, shapes["decoder"]["layer_0"])
    )
    # The paper's runs logged 109.6 million. Ours has biases too.
    layers = configs.load("length_paper").model.num_layers
    assert one + (layers - 1) * layer == pytest.approx(109.6e6, rel=0.002)


def test_the_scratchpad_sweeps_have_the_paper_s_formats_and_share_runs(monkeypatch):
    monkeypatch.setattr(plan, "_rehearse", lambda config: None)
    whole, short, bare = (
        {(v.group, v.name): v.runs for v in plan.expand(f"sweeps/{name}", {}, [0]).variants}
        for name in ("scratchpad", "scratchpad_short", "length")
    )
    left_out = {"icovr".replace(part, "") for part in "icovr"}
    assert {name for _, name in whole} == {"no scratchpad", "icovr", "co", *left_out}
    assert all(runs == whole[key] for key, runs in short.items())
    assert short["t5", "no scratchpad"] == bare["addition", "t5"]


@pytest.mark.slow
@pytest.mark.parametrize(("scheme", "scratchpad"), [("sinusoidal", ""), ("shaw", "o")])
@pytest.mark.optimised
def test_a_user_s_problem_is_learnt_and_scored_by_greedy_decoding(tmp_path, scheme, scratchpad):
    changes = {"position.scheme": scheme, "data.scratchpad": scratchpad, "data.vocab_size": 12}
    config = toy.configure(**changes, **{"train.steps": 400, "optimizer.warmup_steps": 20})
    config.optimizer.learning_rate = 0.01
    config.data.train_examples = 300  # Enough to hold all 14 prompts.
    run = training.train(config, tmp_path, devices=ONE_DEVICE)
    assert run.results["seen_accuracy"] == run.results["seen_in_training"] == 1
    log = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])
    assert log["valid_whole_target"] == 1

    read, right = reader(run.task, run.params), {}
    rows = [row for split in ("seen", "unseen") for row in outputs.read(run.task.folder, split)]
    for row in rows:
        prompt, written = row.prompt.split(), []
        while "<eos>" not in written and len(written) < (21 if scratchpad else 2):
            written.append(run.task.words.words[read(prompt + written)[-1].argmax()])
        assert row.output == " ".join(written)
        answer = written[written.index("<answer>") + 1 :] if "<answer>" in written else written
        right.setdefault(str(len(prompt) - 2), []).append(answer == [prompt[-2], "<eos>"])
    assert run.results["accuracy_by_length"] == {n: np.mean(own) for n, own in right.items()}
    assert run.results["examples_by_length"] == {"1": 4, "2": 4, "3": 4, "4": 6, "5": 6}
    assert run.results["unseen_accuracy"] == np.mean(right["4"] + right["5"])
    assert "100.0% at seen lengths" in run.task.summary(run.results)
    assert "not learnt" in run.task.summary(run.results | {"seen_accuracy": 0.94})
