"""A trainer for sweeps that trains nothing, and stores the scores that a test gives it."""

import shutil

from relpos_jax import config as configs
from relpos_jax.runs import code, provenance, software
from relpos_jax.schemes.table import all_parts
from relpos_jax.storage import versioned
from relpos_jax.sweeps import launch, plan
from tests.training import toy

RATE = "optimizer.learning_rate"


def planned(workdir, define, source=toy.__file__, overrides=None, seeds=(0, 1)):
    return plan.expand(source, overrides or {}, seeds, name="mine", define=define, workdir=workdir)


def keep_only_the_scores(run):
    for path in list(run.iterdir()):
        if path.name not in ("config.json", "results.json"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


class Trainer:
    """`scores(config)` is "failed", "diverged", or results. Their "loss" is the validation loss."""

    def __init__(self, monkeypatch, scores):
        self.scores, self.configs = scores, []
        monkeypatch.setattr(launch, "run", self.run)

    def run(self, todo, slots, then):
        for job in todo:
            self.train(job)
            todo += then(job)
        return [job for job in todo if not job.is_done]

    def train(self, job):
        flags = dict(flag.removeprefix("--config.").split("=", 1) for flag in job.flags[3:])
        self.configs.append(config := configs.load(job.flags[0].partition("=")[2], flags))
        record = {**config.to_dict(), **software.describe(), "prepared": [], "history": []}
        parts = all_parts(config.position.to_dict())
        own = {f"scheme {part.name}": provenance.of_code(type(part)) for part in parts}
        record |= {code.KEY: code.of(parts), provenance.KEY: {k: x for k, x in own.items() if x}}
        if (scores := self.scores(config)) == "diverged":
            record["diverged"] = "NaN"
        versioned.write(job.folder / "config.json", record)
        if isinstance(scores, dict):
            selected = {"name": "last", "valid_losses": {"last": scores.get("loss", 1.0)}}
            results = {**scores, "steps": 10, "selected": selected}
            if ":" in config.task:
                results["compared_by"] = {"metric": next(iter(scores)), "sha256": "0"}
            versioned.write(job.folder / "results.json", results)
