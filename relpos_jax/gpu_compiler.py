"""Compiles for NVIDIA GPUs on a machine that has none. Run it to print the packages it needs."""

from relpos_jax.diagnostics.gpu_compiler import gpu_mesh, requirements
from relpos_jax.diagnostics.programs import Program
from relpos_jax.diagnostics.programs import compile_for as compile_for_gpu

__all__ = ["Program", "compile_for_gpu", "gpu_mesh"]

if __name__ == "__main__":
    print(*requirements())
