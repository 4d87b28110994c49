import json
import sys

import jax
import numpy as np
import pytest
from etils import epath
from scipy.spatial.distance import jensenshannon
from scipy.special import softmax

from experiments import attention as command
from relpos_jax import config, tasks, training
from relpos_jax.data.vocabulary import Vocabulary
from relpos_jax.errors import InputError
from relpos_jax.storage import remote
from relpos_jax.studies import attention, attention_report
from relpos_jax.sweeps.plan import Sweep, Variant
from relpos_jax.tasks.algorithmic import outputs
from tests import finished
from tests.conformance import random_like
from tests.tables import unpadded
from tests.tasks.algorithmic import toy
from tests.tasks.language_model import toy as text_toy
from tests.training.stand_in import bucket  # noqa: F401


def causal(logits):
    return softmax(np.where(np.tri(logits.shape[-1]), logits, -np.inf), axis=-1)


def test_the_distance_is_the_least_true_divergence_over_all_pairs_of_heads():
    rng = np.random.default_rng(0)
    first, second = (causal(rng.normal(0, 3, (3, heads, 7, 7))) for heads in (4, 2))
    second[2, 0] = first[2, 3]  # A pair that the paper's code would pass over.
    expected = [
        min(np.mean(jensenshannon(p, q, axis=1) ** 2) for p in a for q in b)
        for a, b in zip(first, second, strict=True)
    ]
    np.testing.assert_allclose(attention.distance_by_layer(first, second), expected, atol=1e-12)
    assert expected[2] == 0 < expected[0]


def test_the_histogram_counts_each_query_s_heaviest_key():
    weights = np.zeros((1, 2, 20, 20))
    weights[0, 0], weights[0, 1, :, 0] = 0.6 * np.eye(20, k=-3) + 0.4 * np.eye(20), 1
    # Queries 18 and 19 look back 3/19 and 3/20 in one head, 18/19 and 19/20 in the other.
    counts = attention.attended_distances(weights, first_query=18)
    assert {i: n for i, n in enumerate(counts) if n} == {3: 2, 18: 1, 19: 1}


def finish(task, change=lambda path, x: x):
    """Makes the task's folder that of a finished run, with random parameters."""
    params = random_like(jax.eval_shape(task.init, jax.random.key(0)))
    finished.store(task, jax.tree.map_with_path(change, params))
    return task.folder


def blind(path, x):
    return x * ("query" not in jax.tree_util.keystr(path))


def algorithmic_run(folder, scheme, prompt="last a b <sep>"):
    task = toy.make_task(folder, **{"position.scheme": scheme, "data.scratchpad": "o"})
    for split, target in [
        ("seen", "<answer> b <eos>"),
        ("unseen", "out a # out b <answer> b <eos>"),
    ]:
        outputs.write(task.folder, split, [outputs.Output(2, True, prompt, target, target)], False)
    return finish(task, blind)


@pytest.mark.slow
def test_the_command_on_models_whose_attention_is_known(tmp_path, bucket, monkeypatch, capsys):  # noqa: F811
    """With zero queries, `none` attends evenly, and `alibi` by its slopes alone."""
    names = ("none", "alibi")
    folders = [algorithmic_run(tmp_path / "runs" / name, name) for name in names]
    variants = [Variant(name, "last", None, {}, {"0": name}) for name in names]
    Sweep("mine", "", variants, {}).save(tmp_path)

    def run(*flags):
        monkeypatch.setattr(sys, "argv", ["attention", f"--output={tmp_path / 'out'}", *flags])
        command.main()
        return json.loads((tmp_path / "out/attention.json").read_text())["runs"]

    def divergence(length):
        back = np.subtract.outer(np.arange(length), np.arange(length))
        return np.mean(jensenshannon(causal(0.0 * back), causal(-back / 256), axis=1) ** 2)

    even, alibi = run(f"--workdir={tmp_path}", "--group=last")
    assert even["distance_by_layer"] == pytest.approx([0, 0])
    expected = (divergence(6) + divergence(11)) / 2
    assert alibi["distance_by_layer"] == pytest.approx([expected] * 2, rel=1e-2)
    assert alibi["attended_distance"] == [1] + [0] * 19
    assert "| alibi | 0 |" in unpadded(capsys.readouterr().out)
    assert len(list(tmp_path.glob("out/*.png"))) == 2

    # Of equal weights the first wins: 9/10 and 10/11 back from the two queries of the answer.
    remote.copy(folders[0], bucket / "run")
    [even] = run(str(bucket / "run"), "--unseen")
    assert even["attended_distance"][18] == 1
    with pytest.raises(InputError, match="--group is 'copy'; choose from last"):
        run(f"--workdir={tmp_path}", "--group=copy")
    other = algorithmic_run(tmp_path / "other", "none", "last b b <sep>")
    with pytest.raises(InputError, match="differ in their test data"):
        run(str(folders[0]), str(other))


@pytest.mark.slow
def test_a_language_model_is_read_in_its_segments(tmp_path):
    task = text_toy.make_task(tmp_path)
    task.prepare()
    np.savez(task.folder / "test.losses.npz", tokens=np.arange(8))
    named = [("text", finish(task))]
    chosen = training.open_run(task.folder).task.probes(unseen=False)
    assert [probe.inputs for probe in chosen] == [([0, 1, 2],), ([3, 4, 5],), ([6, 7],)]
    assert sum(attention_report.measure(named, 2, False)[0].attended_distance) == pytest.approx(1)
    with pytest.raises(InputError, match="needs algorithmic runs"):
        attention_report.measure(named, 2, True)


@pytest.mark.slow
def test_a_translator_s_padding_changes_no_weight(tmp_path):
    sizes = {"model.features": 8, "model.num_layers": 1, "model.mlp_features": 8}
    task = tasks.find("translation")(config.load("quickstart", sizes), epath.Path(tmp_path))
    (tmp_path / "vocabulary.model").write_bytes(Vocabulary.train(["a b c"], 7, "word").model)
    (tmp_path / "test.sources.txt").write_text("a b c\n")
    (tmp_path / "test.references.txt").write_text("c b\n")
    run = training.open_run(finish(task))
    [probe] = run.task.probes(unseen=False)
    assert list(map(task.vocabulary.decode, probe.inputs)) == ["a b c", "c b"]

    expected = attention_report.weights_on(run, probe, list(map(len, probe.inputs)))
    assert expected.shape == (1, 4, 3, 3)
    np.testing.assert_allclose(attention_report.weights_on(run, probe, (9, 6)), expected, atol=1e-6)
