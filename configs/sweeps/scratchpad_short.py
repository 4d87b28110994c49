"""Addition with no scratchpad, the full one (icovr) and the minimal one (co), for each scheme."""

import functools
import runpy

from relpos_jax.storage import bundled

_WHOLE = runpy.run_path(str(bundled.files("configs")["sweeps/scratchpad"]))

SEEDS = (0,)
get_config = _WHOLE["get_config"]
sweep = functools.partial(_WHOLE["sweep"], formats=("", "icovr", "co"))
