import textwrap

import pytest

from relpos_jax import config
from relpos_jax.config import fields
from relpos_jax.errors import InputError
from relpos_jax.storage import bundled
from relpos_jax.sweeps import plan, schedule, slots
from tests.training import toy


def sweep_file(folder, body):
    text = "from tests.training.toy import get_config\nSEEDS = (3, 4)\ndef sweep(add):\n"
    (folder / "mine.py").write_text(text + textwrap.indent(body, "    "))
    return str(folder / "mine.py")


def assert_flags_give_the_planned_configs(jobs, source):
    for job in jobs:
        flags = dict(flag.removeprefix("--config.").split("=", 1) for flag in job.flags[3:])
        assert fields.identity(config.load(source, flags)) == job.folder.name


def test_each_job_is_the_config_that_was_checked_and_shared_runs_are_trained_once(tmp_path):
    body = """
add({"position.shaw.clip": (8, 4), "data.words": "1, 2"})
add({"data.carry": True, "optimizer.learning_rate": 1e-5}, name="slow")
add({"data.carry": True, "optimizer.learning_rate": 1e-5}, name="slow", group="again")
"""
    source = sweep_file(tmp_path, body)
    sweep = plan.expand(source, {"train.steps": "7"}, None)
    jobs = schedule.Schedule([sweep], tmp_path).jobs
    first = "position.shaw.clip=(8, 4), data.words=1, 2"
    assert [job.title for job in jobs] == [f"{n}, seed {s}" for s in "34" for n in (first, "slow")]
    assert_flags_give_the_planned_configs(jobs, source)
    sweep.save(tmp_path)
    assert [v.runs for v in plan.Sweep.stored(tmp_path)[0].variants] == [
        v.runs for v in sweep.variants
    ]


def test_a_run_is_known_by_what_can_change_its_result():
    def name(**changes):
        return fields.identity(toy.configure({k.replace("__", "."): v for k, v in changes.items()}))

    assert name() == name(train__parallel="pmap") == name(position__t5__num_buckets=8)
    others = [name(seed=1), name(train__steps=11), name(position__shaw__clip=3), name()]
    assert len({*others, name(train__eval_every=2), name(data__words="new")}) == 6


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('add({"train.stpes": 1})', "no field train.stpes"),
        ('add({"position.scheme": "shwa"})', "unknown scheme 'shwa'"),
        ('add({"data.corpus": "/no/such"})', "no corpus /no/such"),
        ('add({"position.t5.num_buckets": 8})', "same experiment as 'base'"),
        ('add({"model.dropout": 0.1}, name="base")', "same name"),
        ('add({"seed": 1})', "sets seed"),
        ('add({"train.steps": 1})', "sets train.steps"),
    ],
)
def test_a_bad_last_variant_is_named(tmp_path, line, message):
    with pytest.raises(InputError, match=f"In the variant .*{message}"):
        plan.expand(sweep_file(tmp_path, f"add({{}})\n{line}"), {"train.steps": "7"}, None)


def test_an_option_needs_a_variant_that_reads_it(tmp_path):
    source = sweep_file(tmp_path, "add({})\nadd({'position.scheme': 't5'})")
    assert len(plan.expand(source, {"position.t5.num_buckets": "8"}, [0]).variants) == 2
    with pytest.raises(InputError, match=r"position\.rope\.base is 9\.0, but the sweep"):
        plan.expand(source, {"position.rope.base": "9"}, [0])


@pytest.mark.slow
def test_the_bundled_sweeps_share_their_common_runs(monkeypatch):
    monkeypatch.setattr(plan, "_rehearse", lambda config: None)
    names = [name for name in bundled.files("configs") if name.startswith("sweeps/")]
    runs = {}
    for name in names:
        sweep = plan.expand(name, {}, [0])
        assert_flags_give_the_planned_configs(schedule.Schedule([sweep], "runs").jobs, name)
        runs |= {(sweep.name, v.title): v.runs["0"] for v in sweep.variants}
    assert runs["clipping", "k = 16"] == runs["key_value", "both"] == runs["schemes", "shaw"]
    assert runs["key_value", "neither"] == runs["schemes", "none"]
    assert runs["absolute_relative", "en-fr: shaw"] != runs["absolute_relative", "en-de: shaw"]


def test_jobs_get_their_own_cores_and_chips(monkeypatch):
    assert [s.cores for s in slots.share_out(2, [0, 2, 5], "cpu", 1)] == [(0, 2), (5,)]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,7")
    environments = [s.environment for s in slots.share_out(2, [0, 1], "gpu", 2)]
    assert environments == [{"CUDA_VISIBLE_DEVICES": "3"}, {"CUDA_VISIBLE_DEVICES": "7"}]
    assert slots.share_out(4, range(8), "tpu", 4)[3].environment["TPU_VISIBLE_CHIPS"] == "3"
    with pytest.raises(InputError, match="has 4 chips"):
        slots.share_out(5, range(8), "tpu", 4)
