"""The table of back ends, the rule by which "auto" picks one, and the call."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import jax

from relpos_jax.core import meshes
from relpos_jax.core.backends import (
    blockwise,
    dense,
    dense_cpu,
    far_keys,
    features,
    flash,
    refusals,
    tpu,
)
from relpos_jax.core.backends.features import Feature
from relpos_jax.core.backends.flash import cudnn, splash
from relpos_jax.core.inputs import Attended, AttentionInputs
from relpos_jax.errors import InputError, checks
from relpos_jax.schemes.base import Scheme
from relpos_jax.schemes.terms import Terms

PLATFORMS = {"cpu": "a CPU", "cuda": "an NVIDIA GPU", "tpu": "a TPU", "default": "this device"}
"""The branches of `lax.platform_dependent`."""


@dataclasses.dataclass(frozen=True)
class Backend:
    attend: Callable[[AttentionInputs], Attended]
    supports: frozenset[Feature]
    platforms: tuple[str, ...] = tuple(PLATFORMS)
    check: Callable[[AttentionInputs], None] = lambda inputs: None
    """Raises `InputError` at sizes or on a machine where it cannot serve."""
    takes_rows: Callable[[Any], Any] | None = None
    """Maps the keys' segment ids to the rows that it can serve, if not all."""

    def rows(self, ids: Any) -> Any:
        return None if self.takes_rows is None or ids is None else self.takes_rows(ids)


_ALL = frozenset(Feature)
_OF_KERNELS = frozenset({Feature.TABLES, Feature.SINK, Feature.SEGMENTS})
_OF_FLASH = _OF_KERNELS | {Feature.WINDOW, Feature.PRODUCT, Feature.SHARDS}
_TPU = ("tpu", "cpu")
BACKENDS = {
    "dense": Backend(dense.attend, _ALL),
    "dense_cpu": Backend(dense_cpu.attend, _ALL),
    "blockwise": Backend(far_keys.in_parts(blockwise.attend), _ALL - {Feature.WEIGHTS}),
    "cudnn": Backend(
        flash.on_cudnn, _OF_FLASH | {Feature.FLOAT16}, ("cuda",), cudnn.check, cudnn.unpacked_rows
    ),
    "splash": Backend(flash.on_splash, _OF_FLASH | {Feature.FLOAT32}, _TPU, splash.check),
    "pallas_tpu": Backend(tpu.attend, _OF_KERNELS | {Feature.SLOPES, Feature.FLOAT32}, _TPU),
}
FLASH = {"cuda": "cudnn", "tpu": "splash"}
IMPLEMENTATIONS = ("auto", *BACKENDS, "pallas")

DENSE_ON_GPU = 160
"""Up to this length "auto" is dense on a GPU, even where a fused kernel could serve."""

DENSE_ON_TPU = 320
"""Without splash, "auto" is dense on a TPU up to this length, where the logits fit easily."""

DENSE_BYTES_ON_GPU = 512 << 20
"""On a GPU, "auto" is dense while the float32 logits of each device take at most this."""


def auto(inputs: AttentionInputs) -> str:
    return _without_flash(inputs) if _why_not_flash(inputs) else FLASH[inputs.platform]


def _why_not_flash(inputs: AttentionInputs) -> str | None:
    if (name := FLASH.get(inputs.platform)) is None:
        return f"there is no flash kernel for {PLATFORMS[inputs.platform]}"
    inputs, least = _by_slots(inputs), DENSE_ON_GPU + 1 if name == "cudnn" else flash.SHORTEST
    if inputs.q.shape[1] * inputs.k.shape[1] < least**2:
        return f"{name} pays only from {least} tokens"
    if lacking := [x.value for x in features.needed(inputs) if x not in BACKENDS[name].supports]:
        return f"{name} does not support {'; nor '.join(lacking)}"
    try:
        BACKENDS[name].check(inputs)
    except InputError as error:
        return f"{name} cannot serve: {error}"
    return (cause := flash.why_not_worthwhile(inputs)) and f"not {name}, since {cause}"


def _without_flash(inputs: AttentionInputs) -> str:
    if inputs.return_weights:
        return "dense"
    queries, keys = inputs.q.shape[1], inputs.k.shape[1]
    if inputs.platform == "cuda":
        logits = meshes.rows_and_heads_per_device(inputs.q) * queries * keys
        is_small = queries * keys <= DENSE_ON_GPU**2 or 4 * logits <= DENSE_BYTES_ON_GPU
        return "dense" if is_small else "blockwise"
    if inputs.platform != "cpu":
        return "dense" if queries * keys <= DENSE_ON_TPU**2 else "blockwise"
    if queries * keys > _crossing_on_cpu(inputs) ** 2:
        return "blockwise"
    return "dense_cpu" if dense_cpu.suits(inputs) else "dense"


def _crossing_on_cpu(inputs: AttentionInputs) -> int:
    """The length from which blockwise attention is the faster, as measured."""
    terms, pairs = inputs.terms, inputs.pairs
    if pairs.has_params or terms.product is not None:
        return 160
    if all(t.keys is None and t.values is None for t in terms.tables):
        return 256
    # Its look-ups are cheap if they keep to a band.
    by_slots = pairs.consecutive or pairs.consecutive_rows is not None
    return 104 if by_slots and pairs.edges is None else 160


def explain(implementation: str, inputs: AttentionInputs) -> tuple[str, str | None]:
    """The back end, and why "auto" takes no flash kernel, or in which batches it will not."""
    name = _choose(implementation, inputs)
    if implementation != "auto" or name not in FLASH.values():
        return name, _why_not_flash(inputs) if implementation == "auto" else None
    cases = ["packed rows"] * (
        BACKENDS[name].rows(inputs.pairs.visibility.kv_segment_ids) is not None
    )
    cases += ["gaps in its positions"] * (inputs.pairs.consecutive_rows is not None)
    remark = f"{_without_flash(inputs)} for a batch with {' or '.join(cases)}"
    return name, remark if cases else None


def check(
    implementation: str, inputs: AttentionInputs, by_part: Mapping[Scheme, Terms], ids: Any
) -> None:
    """Raises if a named back end cannot comply on any platform. `ids` are the keys', as given."""
    if implementation == "auto":
        return
    inputs, backend = _by_slots(inputs), BACKENDS[_choose(implementation, inputs)]
    needed = features.needed(inputs)
    if lacking := [features.describe(x, by_part) for x in needed if x not in backend.supports]:
        able = [key for key, other in BACKENDS.items() if other.supports.issuperset(needed)]
        raise InputError(
            f"implementation={implementation!r} does not support {'; nor '.join(lacking)}. "
            f"Use 'auto', or one of {', '.join(map(repr, able))}."
        )
    try:
        backend.check(inputs)
        rows = backend.rows(ids)
        if rows is not None and not isinstance(rows, jax.core.Tracer) and not rows.all():
            raise InputError("a row is packed, or has padding in its middle")
    except InputError as error:
        raise InputError(
            f"implementation={implementation!r} cannot serve here: {error}. Use 'auto'."
        ) from None


def attend(implementation: str, inputs: AttentionInputs) -> Attended:
    names = {x: _choose(implementation, inputs.replace(platform=x)) for x in PLATFORMS}

    def is_as_default(platform: str) -> bool:
        if (name := names[platform]) != names["default"]:
            return False
        if platform == "tpu":
            return "default" in BACKENDS[name].platforms
        return name == "dense" and not (platform == "cuda" and inputs.terms.tables)

    # Tracing takes time, so a platform gets no branch where it would have the default's program.
    platforms = tuple(x for x in PLATFORMS if x == "default" or not is_as_default(x))
    if platforms == ("default",):
        return BACKENDS["dense"].attend(inputs)
    return _jitted(implementation, platforms, inputs)


def _choose(implementation: str, inputs: AttentionInputs) -> str:
    if implementation == "auto":
        return auto(inputs)
    return "pallas_tpu" if implementation == "pallas" else implementation


def _by_slots(inputs: AttentionInputs) -> AttentionInputs:
    """The inputs as they are if the positions that `jit` hides turn out to be consecutive."""
    return inputs if inputs.pairs.consecutive_rows is None else inputs.with_slot_offsets()


# Outside `jit`, JAX would compile the loops and branches again at every call.
@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _jitted(implementation: str, platforms: tuple[str, ...], inputs: AttentionInputs) -> Attended:
    def on(platform: str, inputs: AttentionInputs) -> Attended:
        inputs = inputs.replace(platform=platform)
        name = _choose(implementation, inputs)
        if platform in BACKENDS[name].platforms:
            return _by_rows(name, implementation == "auto", inputs)
        message = f"implementation={name!r} does not run on {PLATFORMS[platform]}. Use 'auto'."
        return refusals.when_lowered(InputError(message), inputs)

    # Chosen when lowering, so that a CPU that compiles for an accelerator gets that one's program.
    return jax.lax.platform_dependent(inputs, **{x: functools.partial(on, x) for x in platforms})


def _by_rows(name: str, is_auto: bool, inputs: AttentionInputs) -> Attended:
    """Takes the fast path if the positions and ids that `jit` hides turn out to allow it."""
    backend, pairs = BACKENDS[name], inputs.pairs
    unpacked = backend.rows(pairs.visibility.kv_segment_ids)
    conditions = [x for x in (pairs.consecutive_rows, unpacked) if x is not None]
    if not conditions or Feature.POSITIONS in backend.supports:  # Such a one branches by itself.
        return backend.attend(inputs)
    rows = functools.reduce(operator.and_, conditions)

    def fast(inputs: AttentionInputs) -> Attended:
        return backend.attend(_by_slots(inputs))

    if not is_auto:
        result = fast(inputs)
        return result._replace(out=checks.poison(result.out, rows))
    other = _without_flash(inputs)
    slow = BACKENDS[other].attend
    # A `cond` keeps what both branches save for the gradient, and dense attention saves its logits.
    return meshes.if_all(rows, fast, jax.checkpoint(slow) if other == "dense" else slow, inputs)
