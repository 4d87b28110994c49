"""Every back end, on the devices at hand, against the literal formula."""

import contextlib
import logging
import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import tqdm
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from relpos_jax.core.attention import attention
from relpos_jax.diagnostics.check import calls
from relpos_jax.diagnostics.check.calls import Call
from relpos_jax.diagnostics.check.findings import Findings
from relpos_jax.errors import InputError, first_line
from relpos_jax.metrics import tables

logger = logging.getLogger(__name__)

TOLERANCES = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}
_AXIS, _MOST_THREADS = "devices", 8

_EXPLANATION = """## Back ends against the literal formula

Each cell is the largest relative error among the output and the gradients. A dash means that the
back end refuses the call, or does not run on this device."""


def check(implementations: Sequence[str]) -> Findings:
    logger.info("Comparing %s with the formula.", ", ".join(implementations))
    # Compiling takes most of the time, so it goes on in other threads.
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as threads:
        started = [
            (call, dtype, name, _start(call, dtype, name, threads))
            for call in calls.calls()
            for dtype in call.dtypes
            for name in implementations
        ]
        rows = [
            {"call": call.title, "dtype": dtype, "implementation": name}
            | _judge(call, dtype, name, run)
            for call, dtype, name, run in tqdm.tqdm(started, "back ends", leave=False, disable=None)
        ]
    failures = [
        "{implementation} on '{call}' in {dtype}: {failure}".format(**row)
        for row in rows
        if "failure" in row
    ]
    notes = []
    for name in implementations:
        refusals = [row.get("refusal") for row in rows if row["implementation"] == name]
        if all(refusals):
            notes.append(f"{name} took none of the calls: {min(filter(None, refusals), key=len)}")
    if len(notes) == len(implementations):
        failures.append(f"Nothing was compared with the formula. {notes[0]}")
    return Findings("\n\n".join([_EXPLANATION, _table(rows), *notes]), rows, failures)


def _judge(call: Call, dtype: str, implementation: str, run: Callable[[], Any]) -> dict[str, Any]:
    try:
        out, gradients = run()
    except Exception as error:  # One back end's crash must not hide the others' results.
        if isinstance(error, InputError) and implementation != "auto":
            return {"refusal": str(error).splitlines()[0]}
        logger.exception("%s crashed.", implementation)
        return {"failure": first_line(error)}
    errors = call.errors(out, gradients)
    if broken := [name for name, error in errors.items() if not math.isfinite(error)]:
        return {"failure": f"the {broken[0]} is not finite."}
    worst = max(errors, key=errors.__getitem__)
    if errors[worst] > TOLERANCES[dtype]:
        return {"errors": errors, "failure": f"the {worst} is off by {errors[worst]:.1e}."}
    return {"errors": errors}


def _start(call: Call, dtype: str, implementation: str, threads: Executor) -> Callable[[], Any]:
    """Begins to compile. The result returns the output and the gradients, or raises any error."""
    traced = {name: x for name, x in call.options.items() if hasattr(x, "shape")}
    options = {
        **call.options,
        "scheme": call.scheme,
        "implementation": implementation,
        # By default an accelerator would round float32 operands.
        "precision": "highest" if dtype == "float32" else None,
        "sequence_axis": _AXIS if call.split == "length" else None,
    }

    def both_ways(operands: Any, traced: Any, d_out: jax.Array) -> tuple[Any, Any]:
        out, pull = jax.vjp(lambda x: attention(**x, **options | traced), operands)
        return out, pull(d_out)[0]

    qkv = {name: call.operands[name].astype(jnp.dtype(dtype)) for name in "qkv"}
    mesh = None
    if call.split:
        axis = ("rows", "length").index(call.split)
        count = math.gcd(qkv["q"].shape[axis], jax.device_count() // 2 * 2)
        mesh = Mesh(jax.devices()[:count], (_AXIS,))
        qkv = jax.device_put(qkv, NamedSharding(mesh, PartitionSpec(*[None] * axis, _AXIS)))
    arguments = call.operands | qkv, traced, call.d_out.astype(jnp.dtype(dtype))
    compiled: Future[Any] = Future()
    try:
        with jax.set_mesh(mesh) if mesh else contextlib.nullcontext():
            compiled = threads.submit(jax.jit(both_ways).lower(*arguments).compile)
    except Exception as error:
        compiled.set_exception(error)
    return lambda: jax.device_get(compiled.result()(*arguments))


def _table(rows: Sequence[dict[str, Any]]) -> str:
    lines: dict[tuple[str, str], dict[str, str]] = {}
    for row in rows:
        call, dtype = row["call"], row["dtype"]
        line = lines.setdefault(
            (call, dtype), {"": call, "type": dtype, "allowed": f"{TOLERANCES[dtype]:.0e}"}
        )
        words = [f"{max(row['errors'].values()):.1e}"] if "errors" in row else []
        words += ["FAILED"] if "failure" in row else []
        line[row["implementation"]] = " ".join(words) or "-"
    return tables.markdown(list(lines.values()))
