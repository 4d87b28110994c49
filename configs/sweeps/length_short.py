"""The length study without addition, which takes the longest and separates no two schemes."""

import functools
import runpy

from relpos_jax.storage import bundled

_WHOLE = runpy.run_path(str(bundled.files("configs")["sweeps/length"]))

SEEDS = _WHOLE["SEEDS"]
get_config = _WHOLE["get_config"]
sweep = functools.partial(_WHOLE["sweep"], problems=("copy", "reverse", "copy_same", "scan"))
