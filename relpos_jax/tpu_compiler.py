"""Compiles for a TPU on a machine that has none. Run it to print the package that it needs."""

from relpos_jax.diagnostics.programs import Program
from relpos_jax.diagnostics.programs import compile_for as compile_for_tpu
from relpos_jax.diagnostics.tpu_compiler import libtpu_requirement, tpu_mesh

__all__ = ["Program", "compile_for_tpu", "tpu_mesh"]

if __name__ == "__main__":
    print(libtpu_requirement())
