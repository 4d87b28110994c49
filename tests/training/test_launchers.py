"""Which GPUs a process keeps under Slurm and Open MPI, with two processes on loopback."""

import json
import os
import socket
import subprocess
import sys

import jax
import pytest

from relpos_jax.training import hosts

SLURM = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_NTASKS": "2"}
MPI = {"OMPI_MCA_orte_hnp_uri": "0.0;tcp://127.0.0.1:0", "OMPI_COMM_WORLD_SIZE": "2"}
MPI_5 = {"PRTE_LAUNCHED": "1", "PMIX_NAMESPACE": "prterun-127.0.0.1-21474@1"}


def cases(rank):
    """The environment of a process, and the GPUs that it should keep."""
    slurm, mpi = SLURM | {"SLURM_PROCID": rank}, MPI | {"OMPI_COMM_WORLD_RANK": rank}
    two_hosts = slurm | {"SLURM_STEP_NUM_NODES": "2", "SLURM_LOCALID": "0"}
    one_host = slurm | {"SLURM_STEP_NUM_NODES": "1", "SLURM_LOCALID": rank}
    bound = one_host | {"CUDA_VISIBLE_DEVICES": "0,1"}
    mpi_5 = MPI_5 | {f"OMPI_COMM_WORLD_{x}": rank for x in ("RANK", "LOCAL_RANK")}
    mpi_5["OMPI_COMM_WORLD_SIZE"] = "2"
    return [
        (two_hosts, "all"),
        (two_hosts | {"JAX_LOCAL_DEVICE_IDS": "2,3"}, "2,3"),
        (one_host, rank),
        (bound | {"SLURM_GPUS_PER_TASK": "a100:2"}, "all"),
        (bound | {"SLURM_GPUS_PER_TASK": "1"}, rank),
        (bound | {"SLURM_TRES_PER_TASK": "cpu=4,gres/gpu:a100=2"}, "all"),
        (bound | {"SLURM_TRES_PER_TASK": "gres/gpu:2,cpu:4"}, "all"),
        (bound | {"SLURM_TRES_PER_TASK": "cpu=2,gres/gpu=1"}, rank),
        (mpi_5 | {"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, rank),
        (mpi | {"OMPI_COMM_WORLD_LOCAL_SIZE": "1", "OMPI_COMM_WORLD_LOCAL_RANK": "0"}, "all"),
        (mpi | {"OMPI_COMM_WORLD_LOCAL_SIZE": "2", "OMPI_COMM_WORLD_LOCAL_RANK": rank}, rank),
    ]


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return str(free.getsockname()[1])


@pytest.mark.slow
def test_a_process_takes_every_gpu_that_no_other_is_started_on():
    ports = [free_port() for _ in cases("0")]
    foreign = ("_proxy", "slurm_", "ompi_", "prte_")
    clean = {k: v for k, v in os.environ.items() if not any(x in k.lower() for x in foreign)}
    command = [sys.executable, "-P", __file__, *ports]
    children = [subprocess.Popen([*command, x], env=clean, stdout=subprocess.PIPE) for x in "01"]
    try:
        kept = [json.loads(child.communicate(timeout=300)[0]) for child in children]
    finally:
        for child in children:
            child.kill()
    assert kept == [[gpus for _, gpus in cases(rank)] for rank in "01"]


if __name__ == "__main__":
    *ports, rank = sys.argv[1:]
    hosts.is_first = lambda: True  # It would start the devices, after which none may join again.
    kept = []
    for port, (variables, _) in zip(ports, cases(rank), strict=True):
        address = {
            "JAX_COORDINATOR_PORT": port,
            "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}",
        }
        os.environ.update(variables | address)
        hosts.join(None, None)
        kept.append(jax.config.values["jax_cuda_visible_devices"])
        jax.distributed.shutdown()
        jax.config.update("jax_cuda_visible_devices", "all")
        for name in variables:
            del os.environ[name]
    print(json.dumps(kept))
