"""Problems that give positions, chosen test lengths, and scoring that stops at the first error."""

import itertools
import re
from random import Random

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

from relpos_jax import config as configs
from relpos_jax import models, training
from relpos_jax.errors import InputError, RunError
from relpos_jax.tasks.algorithmic import Example, PositionedExample, outputs, problems
from relpos_jax.training.devices import RowParallel
from tests.conformance import random_like
from tests.tasks.algorithmic import toy

ONE_DEVICE = jax.devices()[:1]
SUMS = ("coupled_addition", "coupled_unequal", "coupled_carries", "coupled_nines", "coupled_heavy")


def drawn(name, lengths=(1, 2, 3, 8, 40)):
    rng = Random(0)
    return [(length, problems.GENERATORS[name](rng, length)) for length in lengths * 40]


def operands(example):
    return [int(re.sub(r"\D", "", side)) for side in example.prompt.split("+")]


def by_position(example):
    found = {}
    tokens = f"{example.prompt} <sep> {example.answer}".split()
    for token, position in zip(tokens, example.positions, strict=True):
        found.setdefault(position, []).append(token)
    return found


@pytest.mark.parametrize("name", SUMS)
def test_a_position_holds_the_digits_of_one_power_of_ten(name):
    for length, example in drawn(name):
        a, b = operands(example)
        columns = {s + 1: [str(x // 10**s % 10) for x in (a, b, a + b)] for s in range(length)}
        last = {length + 1: [str((a + b) // 10**length)]}
        assert by_position(example) == {0: ["add", "+", "<sep>"], **columns, **last}


def test_each_kind_of_sum_is_what_its_name_says():
    kinds = ([operands(e) for _, e in drawn(x, (4,) * 9)] for x in SUMS)
    equal, unequal, carries, nines, heavy = kinds
    assert all(1000 <= min(pair) <= max(pair) <= 9999 for pair in equal)
    sizes = {tuple(len(str(x).lstrip("0")) for x in pair) for pair in unequal}
    assert sizes == {pair for size in range(4) for pair in [(4, size), (size, 4)]}
    assert all(a % 10**s + b % 10**s == 10**s for a, b in carries for s in range(1, 5))
    assert len(set(map(tuple, carries))) > 300
    assert set(map(tuple, nines)) == {x for d in range(1, 10) for x in [(9999, d), (d, 9999)]}
    assert str(heavy).count("9") / (8 * len(heavy)) == pytest.approx(0.55, abs=0.03)


def test_sums_may_be_longer_than_python_prints_an_int():
    assert problems.GENERATORS["coupled_carries"](Random(0), 5000).answer == "0 " * 5000 + "1"


@pytest.mark.parametrize(("name", "way"), [("coupled_copy", 1), ("coupled_reverse", -1)])
def test_an_item_shares_its_position_with_its_copy(name, way):
    for length, example in drawn(name):
        items = example.prompt.split()[1:]
        assert example.answer.split() == items[::way]
        assert [by_position(example)[i + 1] for i in range(length)] == [[x, x] for x in items]
        # Each token that is written lies one step from the one before, the separator included.
        assert set(np.diff(example.positions[length + 1 :])) == {way}


@pytest.mark.parametrize("name", [*SUMS, "coupled_copy", "coupled_reverse"])
def test_the_positions_depend_on_the_length_alone(name):
    assert len({tuple(example.positions) for _, example in drawn(name, (6,))}) == 1


def test_a_chosen_length_has_its_own_examples_and_training_has_no_longer_ones():
    def draw(split, lengths):
        data = configs.load("addition", {"data.test_lengths": lengths}).data
        data.train_examples = 50
        return list(problems.draw(data, split))

    assert [length for length, _ in draw("unseen", (20, 30))] == [20] * 100 + [30] * 100
    assert draw("unseen", (20, 30))[100:] == draw("unseen", (30,))
    assert len({example.prompt for _, example in draw("unseen", (30,))}) == 100
    sizes = [[len(str(x)) for x in operands(example)] for _, example in draw("train", (20,))]
    assert np.max(sizes) == 10
    assert all(a == b for a, b in sizes[:50]) and sum(a != b for a, b in sizes[50:100]) >= 40


def places(length):
    """Far from 0, 1, 2, ..., and different for the same slot of a longer example."""
    return [9, *range(length, 0, -1), 0, *range(1, length + 1)]


def mirror(rng, length):
    items = rng.choices("ab", k=length)
    return PositionedExample(f"mirror {' '.join(items)}", " ".join(items[::-1]), places(length))


def reader(task, params):
    """The logits after each token of one sequence, with no cache, batch or segments."""
    apply = jax.jit(
        lambda *x: task.model.apply({"params": params}, models.Tokens(x[0], None, x[1]))
    )

    def read(tokens, positions):
        rows = (task.words.encode(tokens), positions[: len(tokens)])
        return np.asarray(apply(*(np.pad(x, (0, 32 - len(x)))[None] for x in rows)))[
            0, : len(tokens)
        ]

    return read


def make_task(folder, **overrides):
    own = {"data.problem": f"{__name__}:mirror", "position.scheme": "sinusoidal"}
    return toy.make_task(folder, **own | {"model.num_layers": 1} | overrides)


def random_params(task):
    return random_like(jax.eval_shape(task.init, jax.random.key(0)))


@pytest.mark.parametrize("use_positions", [True, False])
def test_the_loss_is_at_the_problem_s_positions(tmp_path, use_positions):
    task = make_task(tmp_path, **{"data.use_positions": use_positions})
    read, losses = reader(task, params := random_params(task)), []
    for length, example in problems.draw(task.config.data, "valid"):
        tokens = f"{example.prompt} <sep> {example.answer}".split()
        scores = log_softmax(read(tokens, places(length) if use_positions else range(32)), axis=-1)
        labels = task.words.encode([*example.answer.split(), "<eos>"])
        losses += [-scores[length + 1 + i, label] for i, label in enumerate(labels)]
    loss = task.validate(params, RowParallel(ONE_DEVICE))["loss"]
    assert loss == pytest.approx(np.mean(losses), rel=1e-5)
    assert ("positions" in next(task.batches(0))) == use_positions


def up_to_the_first_error(row):
    pairs = list(zip(row.output.split(), row.target.split(), strict=False))
    right = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
    return row._replace(output=" ".join(row.output.split()[: right + 1]))


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize("use_positions", [True, False])
def test_both_ways_of_scoring_are_greedy_decoding(tmp_path, use_positions):
    changes = {"data.problem": f"{__name__}:mirror", "data.use_positions": use_positions}
    changes |= {"position.scheme": "sinusoidal+shaw+log_scale", "position.shaw.clip": 2}
    changes |= {"position.log_scale.train_length": 4, "model.num_layers": 1}
    changes |= {"data.test_length": 0, "data.test_lengths": (4, 14), "data.train_examples": 300}
    changes |= {"train.steps": 200, "optimizer.warmup_steps": 20, "optimizer.learning_rate": 0.02}
    run = training.train(toy.configure(**changes), tmp_path / "run", devices=ONE_DEVICE)
    read = reader(run.task, run.params)
    rows = [row for split in ("seen", "unseen") for row in outputs.read(run.task.folder, split)]
    for row in rows:
        prompt, written = row.prompt.split(), []
        positions = places(row.length) if use_positions else range(32)
        while "<eos>" not in written and len(written) <= row.length:
            written.append(run.task.words.words[read(prompt + written, positions)[-1].argmax()])
        assert row.output.split()[: row.length + 1] == written
        assert row.correct == (written == [*prompt[-2:0:-1], "<eos>"])
    assert run.results["examples_by_length"] == {"1": 4, "2": 4, "3": 4, "4": 12, "14": 12}
    # The comparison needs right outputs, and ones that go wrong after a right start.
    stopped = list(map(up_to_the_first_error, rows))
    assert any(x.correct for x in rows) and any(" " in x.output and not x.correct for x in stopped)

    flag, folder = {"evaluation.stop_at_error": True}, run.task.folder.parent / "again"
    again = training.evaluate(tmp_path / "run", flag, outputs=folder, devices=ONE_DEVICE)
    assert outputs.read(folder, "seen") + outputs.read(folder, "unseen") == stopped
    assert again.results == run.results


@pytest.mark.slow
@pytest.mark.optimised
def test_the_bundled_config_learns_to_add_longer_numbers(tmp_path):
    changes = {"data.train_length": 5, "data.test_lengths": (12,), "data.test_examples": 20}
    changes |= {"data.train_examples": 10_000, "data.valid_examples": 20, "data.buckets": 1}
    changes |= {"train.steps": 700, "optimizer.warmup_steps": 50, "position.crowding.most": 10.0}
    changes |= {"data.extra_tests": ",".join(SUMS[1:])}
    run = training.train(configs.load("addition", changes), tmp_path, devices=ONE_DEVICE)
    scores = {"coupled_addition": run.results["accuracy_by_length"], **run.results["extra_tests"]}
    assert list(scores) == list(SUMS) and scores["coupled_addition"]["12"] >= 0.8
    for split, name in zip(("unseen", *(f"extra_{i}" for i in range(1, 5))), SUMS, strict=True):
        rows = outputs.read(run.task.folder, split)
        sums = (f"{sum(operands(row)):013}"[::-1] for row in rows)
        right = [row.output.split() == [*x, "<eos>"] for row, x in zip(rows, sums, strict=True)]
        assert (len(right), scores[name]["12"]) == (20, np.mean(right))
        assert name in run.task.summary(run.results)


@pytest.mark.parametrize("stop_at_error", [True, False])
def test_logits_that_are_nan_get_no_score(tmp_path, stop_at_error):
    task = make_task(tmp_path, **{"evaluation.stop_at_error": stop_at_error})
    params = jax.tree.map(lambda x: x * np.nan, random_params(task))
    with pytest.raises(RunError, match="NaN"):
        task.test(params, RowParallel(ONE_DEVICE))


GIVEN = [0, 1, 2]


def given(rng, length):
    return PositionedExample("p", "a", GIVEN)


def sometimes(rng, length):
    return given(rng, length) if length < 5 else Example("p", "a")


@pytest.mark.parametrize(
    ("positions", "message"),
    [
        ([0, 1], "Give a list of 3"),
        (None, "Give a list of 3"),
        ([0, 1, 1.5], "Give integers"),
        ([0, -1, 1], "Give integers"),
        ([0, 2**31, 1], "Give integers"),
    ],
)
def test_bad_positions_are_refused(tmp_path, monkeypatch, positions, message):
    monkeypatch.setitem(globals(), "GIVEN", positions)
    with pytest.raises(InputError, match=message):
        make_task(tmp_path, **{"data.problem": f"{__name__}:given"})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data.problem": f"{__name__}:sometimes"}, "some give positions and some do not"),
        ({"data.extra_tests": "copy"}, "mirror and copy, some give positions"),
        ({"data.extra_train": "copy"}, "mirror and copy, some give positions"),
        ({"data.extra_tests": "coupled_cpy"}, "no problem 'coupled_cpy'"),
        ({"data.extra_tests": "coupled_copy,coupled_copy"}, "name each problem once"),
        ({"data.scratchpad": "o"}, "gives positions has no steps"),
        ({"data.scratchpad": "o", "evaluation.stop_at_error": True}, "may still end in the right"),
        ({"position.scheme": "rope+random"}, "spreads the positions out"),
        ({"data.test_lengths": (7,)}, "only one can say"),
        (
            {"data.test_length": 0, "data.test_lengths": (3, 7)},
            "is 3; give an integer of at least 4",
        ),
        ({"data.test_length": 0, "data.test_lengths": (7, 7)}, "each once, in order"),
    ],
)
def test_bad_settings_are_refused_before_training(tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        make_task(tmp_path, **overrides)


@pytest.mark.parametrize("stop_at_error", [True, False])
def test_a_table_needs_a_row_for_each_position_and_not_for_each_token(tmp_path, stop_at_error):
    changes = {"position.scheme": "learned", "data.test_length": 12}
    changes["evaluation.stop_at_error"] = stop_at_error
    make_task(tmp_path, **changes, **{"position.learned.max_length": 13})
    with pytest.raises(InputError, match="but 13 are needed"):
        make_task(tmp_path, **changes, **{"position.learned.max_length": 12})


def test_positions_count_in_the_training_data_but_not_in_the_test_s_digest(tmp_path):
    with_them = make_task(tmp_path / "a")
    without = make_task(tmp_path / "b", **{"data.use_positions": False})
    more = make_task(tmp_path / "c", **{"data.extra_tests": "coupled_copy"})
    assert with_them.fingerprints()["test"] == without.fingerprints()["test"]
    assert with_them.fingerprints()["test"] != more.fingerprints()["test"]
    assert with_them.fingerprints()["train"] != without.fingerprints()["train"]
    outputs.write(with_them.folder, "seen", [], with_positions=True)
    with pytest.raises(InputError, match="these analyses count them"):
        with_them.probes(unseen=False)
