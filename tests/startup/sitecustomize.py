"""Run by the tests' process, and by Python itself in each that they start.

Importing JAX and tracing make millions of objects, and by default the collector visits them often.
"""

import gc

gc.set_threshold(50_000)
