"""A run's scores on tasks of lm-evaluation-harness, in the form that a report compares."""

import json
import os
from collections.abc import Sequence
from typing import Any

from etils import epath

from relpos_jax import pretrained
from relpos_jax.errors import InputError, checks, first_line
from relpos_jax.metrics import tables
from relpos_jax.runs import finished, provenance
from relpos_jax.storage import atomic

KEY = "harness"
"""The entry of a run's scores that says how the harness was called."""

_OF_TRAINING = ("steps", "training_seconds", "parameters", "rescheduled_at")


class Tasks:
    """`names` are the harness's own, or YAML files. `options` are those of `simple_evaluate`."""

    def __init__(self, names: Sequence[str], max_length: int | None, **options: Any) -> None:
        checks.installed("--tasks", "harness", "lm_eval")
        for name, least in {"limit": 1, "num_fewshot": 0}.items():
            if options.get(name) is not None:
                checks.integer(f"--{name}", options[name], least)
        from lm_eval.tasks import TaskManager

        self.names, self._max_length, self._options = list(names), max_length, options
        try:
            self._manager = TaskManager(include_defaults=not all(map(os.path.isfile, names)))
            loaded = self._manager.load(self.names)
        except Exception as error:  # A task brings its own code, and downloads its own data.
            raise InputError(
                f"The harness cannot load {', '.join(names)}: {first_line(error)}. Give names that "
                "`lm-eval ls tasks` lists, or YAML files, and check that their data can be had."
            ) from None
        self._first = names[0] if names[0] in loaded["groups"] else next(iter(loaded["tasks"]))

    def score(self, run: epath.Path, outputs: epath.Path) -> tuple[dict[str, Any], str]:
        """Returns a run's scores and their table, and keeps the harness's log in `outputs`."""
        import lm_eval

        from relpos_jax.pretrained.harness import HarnessModel

        model = HarnessModel(pretrained.load(run), self._max_length)
        log = lm_eval.simple_evaluate(
            model, tasks=self.names, task_manager=self._manager, **self._options
        )
        atomic.write(outputs / "harness.json", json.dumps(log, default=str).encode())
        scores = {
            f"{task}/{name.removesuffix(',none')}": float(value)
            for task, entries in log["results"].items()
            for name, value in entries.items()
            if "," in name and isinstance(value, int | float)
        }
        rows = [row for task in log["samples"].values() for row in task]
        asked = [row[f"{part}_hash"] for row in rows for part in ("doc", "prompt", "target")]
        test = provenance.fingerprint(asked, ",".join(self.names))
        stored = finished.results(finished.serving(run))
        main = min(scores, key=lambda x: (not x.startswith(f"{self._first}/"), "_stderr" in x))
        results = {name: stored[name] for name in _OF_TRAINING if name in stored} | scores
        results |= {
            KEY: {"version": log["lm_eval_version"], "max_length": model.max_length}
            | self._options,
            provenance.KEY: stored.get(provenance.KEY, {}) | {"test": test},
            "compared_by": {"metric": main, **test},
            "caveats": model.caveats,
        }
        return results, tables.markdown(
            [{"score": k, "value": f"{x:.4f}"} for k, x in scores.items()]
        )
