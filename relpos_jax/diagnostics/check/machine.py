"""Which devices and software are being checked, and whether JAX has missed a GPU."""

import shutil
import subprocess

import jax

from relpos_jax.diagnostics.check.findings import Findings
from relpos_jax.runs import software

# What JAX's wheels for CUDA 13 need.
_LEAST_CAPABILITY, _LEAST_DRIVER = 7.5, 580


def check() -> Findings:
    described, devices, cards = software.describe(), jax.devices(), _nvidia_cards()
    lines = [f"{software.label(described)}, with {len(devices)} x {devices[0].device_kind}."]
    lines += ["{}: compute capability {}, driver {}.".format(*x) for x in dict.fromkeys(cards)]
    failures = []
    if cards and devices[0].platform == "cpu" and not jax.config.values["jax_platforms"]:
        name, capability, driver = cards[0]
        is_old = float(capability) < _LEAST_CAPABILITY or int(driver.split(".")[0]) < _LEAST_DRIVER
        failures.append(
            f"JAX uses the CPU, although this machine has a {name}. Install relpos-jax with the "
            f"extra [{'cuda12' if is_old else 'cuda'}], or set JAX_PLATFORMS=cpu to check the CPU."
        )
    figures = {**described, "devices": [x.device_kind for x in devices], "nvidia_cards": cards}
    return Findings("\n\n".join(["## Machine", *lines]), figures, failures)


def _nvidia_cards() -> list[tuple[str, ...]]:
    """The name, compute capability and driver of each, as far as nvidia-smi tells."""
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True)
    lines = [] if answer.returncode else answer.stdout.splitlines()
    return [tuple(line.rsplit(", ", 2)) for line in lines]
