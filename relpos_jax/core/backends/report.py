"""Says which back end each call of attention gets."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from relpos_jax.core import backends
from relpos_jax.core.inputs import AttentionInputs
from relpos_jax.schemes.base import Scheme


class Call(NamedTuple):
    description: str
    lengths: tuple[int, int]
    backend: str
    remark: str | None
    """Why "auto" took no flash kernel, or when it will not."""
    inputs: AttentionInputs
    """The shapes that the back end is given."""

    def __str__(self) -> str:
        tokens, remark = " x ".join(map(str, self.lengths)), self.remark and f" ({self.remark})"
        return f"{self.description}, {tokens} tokens: {self.backend}{remark or ''}"


_recording: contextvars.ContextVar[tuple[str, dict[str, Call]]] = contextvars.ContextVar("calls")


def platform_of(device: Any) -> str:
    """Which of `PLATFORMS` a device is."""
    name = "cuda" if "cuda" in device.client.platform_version.lower() else device.platform
    return name if name in backends.PLATFORMS else "default"


@contextlib.contextmanager
def recording(platform: str) -> Iterator[dict[str, Call]]:
    """Gathers the distinct calls that are traced meanwhile, as one of `PLATFORMS` serves them."""
    token = _recording.set((platform, {}))
    try:
        yield _recording.get()[1]
    finally:
        _recording.reset(token)


def note(implementation: str, scheme: Scheme, inputs: AttentionInputs, axis: str | None) -> None:
    """Records a call, whose length may be split over an axis of the mesh."""
    if (found := _recording.get(None)) is None:
        return
    (platform, calls), q, k = found, inputs.q, inputs.k
    names = "+".join(part.name for part in scheme.parts)
    order = ", causal" if inputs.pairs.visibility.causal else ""
    description = f"{names}{order}, {q.dtype}"
    mesh, inputs = jax.sharding.get_abstract_mesh(), inputs.replace(platform=platform)
    as_one_device: Any = contextlib.nullcontext()
    if axis is not None:
        whole = {"q": q, "k": k, "v": inputs.v}
        inputs = inputs.replace(
            **{n: x[:, : x.shape[1] // mesh.shape[axis]] for n, x in whole.items()}
        )
        manual = mesh.update_axis_types({axis: jax.sharding.AxisType.Manual})
        as_one_device = jax.sharding.use_abstract_mesh(manual)
    with as_one_device:
        name, remark = backends.explain(implementation, inputs)
    shapes = jax.eval_shape(lambda x: x, inputs.with_slot_offsets())
    call = Call(description, (q.shape[1], k.shape[1]), name, remark, shapes)
    calls[str(call)] = call
