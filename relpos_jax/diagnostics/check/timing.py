"""A short benchmark of attention. No time makes the check fail."""

import jax

from relpos_jax.diagnostics.benchmark import attention, report
from relpos_jax.diagnostics.benchmark.race import Rules
from relpos_jax.diagnostics.check.findings import Findings

_RULES = Rules(rounds=5, seconds=3, memory_limit=4 * 2**30)


def check() -> Findings:
    shape, dtype, implementations = (2, 4096, 8, 64), "bfloat16", ["auto", "blockwise"]
    if jax.default_backend() == "cpu":  # It would only interpret the kernels.
        shape, dtype, implementations = (2, 256, 8, 64), "float32", ["auto"]
    case = {
        "title": f"Attention, forward and backward: {attention.describe(shape)}, {dtype}",
        "rows": attention.compare(shape, ["shaw", "rope"], implementations, dtype, _RULES),
    }
    return Findings(report.table(case), case)
