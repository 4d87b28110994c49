"""The table of back ends, the rule by which "auto" picks one, and the call."""

import dataclasses
import functools
from collections.abc import Callable, Mapping

import jax

from relpos_jax.core import meshes
from relpos_jax.core.backends import (
    blockwise,
    cudnn,
    dense,
    dense_cpu,
    far_keys,
    features,
    refusals,
    tpu,
)
from relpos_jax.core.backends.features import Feature
from relpos_jax.core.inputs import Attended, AttentionInputs
from relpos_jax.errors import InputError, checks
from relpos_jax.schemes.base import Scheme
from relpos_jax.schemes.terms import Terms

PLATFORMS = {"cpu": "a CPU", "cuda": "an NVIDIA GPU", "default": "a TPU"}
"""The branches of `lax.platform_dependent`. Any other accelerator gets a TPU's."""


@dataclasses.dataclass(frozen=True)
class Backend:
    attend: Callable[[AttentionInputs], Attended]
    """Raises `InputError` at sizes that it cannot take."""
    supports: frozenset[Feature]
    platforms: tuple[str, ...] = tuple(PLATFORMS)


_ALL = frozenset(Feature)
_OF_KERNELS = frozenset({Feature.PAIR_TERMS, Feature.SINK, Feature.SEGMENTS, Feature.FLOAT32})
BACKENDS = {
    "dense": Backend(far_keys.by_pair(dense.attend), _ALL),
    "dense_cpu": Backend(far_keys.by_pair(dense_cpu.attend), _ALL),
    "blockwise": Backend(far_keys.in_parts(blockwise.attend), _ALL - {Feature.WEIGHTS}),
    "pallas_tpu": Backend(tpu.attend, _OF_KERNELS, ("default", "cpu")),
    "cudnn": Backend(cudnn.attend, frozenset({Feature.FLOAT16}), ("cuda",)),
}
IMPLEMENTATIONS = ("auto", *BACKENDS, "pallas")

DENSE_ON_GPU = 160
"""Up to this length "auto" is dense on a GPU, even where a fused kernel could serve."""

DENSE_ON_TPU = 320
"""The longest length for which "auto" is dense on a TPU, where the logits then fit easily."""

DENSE_BYTES_ON_GPU = 512 << 20
"""On a GPU, "auto" is dense while the float32 logits of each device take at most this."""


def auto(inputs: AttentionInputs) -> str:
    if inputs.return_weights:
        return "dense"
    queries, keys = inputs.q.shape[1], inputs.k.shape[1]
    if inputs.platform == "cuda":
        if queries * keys <= DENSE_ON_GPU**2:
            return "dense"
        if _can_serve("cudnn", inputs):
            return "cudnn"
        logits = meshes.rows_and_heads_per_device(inputs.q) * queries * keys
        return "dense" if 4 * logits <= DENSE_BYTES_ON_GPU else "blockwise"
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


def _can_serve(name: str, inputs: AttentionInputs) -> bool:
    if not BACKENDS[name].supports.issuperset(features.needed(inputs)):
        return False
    try:
        jax.eval_shape(BACKENDS[name].attend, inputs)
    except InputError:
        return False
    return True


def check(implementation: str, inputs: AttentionInputs, by_part: Mapping[Scheme, Terms]) -> None:
    """Raises if a named back end cannot comply on any platform."""
    if implementation != "auto":
        _check(implementation, inputs, functools.partial(features.describe, by_part=by_part))


def _check(name: str, inputs: AttentionInputs, describe: Callable[[Feature], str]) -> None:
    if inputs.pairs.consecutive_rows is not None:
        inputs = inputs.with_slot_offsets()
    needed = features.needed(inputs)
    supports = BACKENDS[_choose(name, inputs)].supports
    if lacking := [x for x in needed if x not in supports]:
        able = [key for key, backend in BACKENDS.items() if backend.supports.issuperset(needed)]
        raise InputError(
            f"implementation={name!r} does not support {'; nor '.join(map(describe, lacking))}. "
            f"Use 'auto', or one of {', '.join(map(repr, able))}."
        )


def attend(implementation: str, inputs: AttentionInputs) -> Attended:
    dense_on = {
        x for x in PLATFORMS if _choose(implementation, inputs.replace(platform=x)) == "dense"
    }
    # Tracing takes time, so a platform gets no branch where it would have the default's program.
    alike = (
        dense_on - ({"cuda"} if inputs.terms.tables else set()) if "default" in dense_on else set()
    )
    platforms = tuple(x for x in PLATFORMS if x == "default" or x not in alike)
    if platforms == ("default",):
        return BACKENDS["dense"].attend(inputs)
    return _jitted(implementation, platforms, inputs)


def _choose(implementation: str, inputs: AttentionInputs) -> str:
    if implementation == "auto":
        return auto(inputs)
    return "pallas_tpu" if implementation == "pallas" else implementation


# Outside `jit`, JAX would compile the loops and branches again at every call.
@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _jitted(implementation: str, platforms: tuple[str, ...], inputs: AttentionInputs) -> Attended:
    def on(platform: str, inputs: AttentionInputs) -> Attended:
        try:
            return _by_positions(implementation, inputs.replace(platform=platform))
        except InputError as error:
            if implementation in BACKENDS and platform in BACKENDS[implementation].platforms:
                raise
            return refusals.when_lowered(error, inputs)

    # Chosen when lowering, so that a CPU that compiles for an accelerator gets that one's program.
    return jax.lax.platform_dependent(inputs, **{x: functools.partial(on, x) for x in platforms})


def _by_positions(implementation: str, inputs: AttentionInputs) -> Attended:
    """Takes the fast path for positions that `jit` hides, if they turn out to be consecutive."""
    rows, name = inputs.pairs.consecutive_rows, _choose(implementation, inputs)
    if rows is None or name.startswith("dense"):  # That one branches for its table terms alone.
        return _call(name, inputs)

    def fast() -> Attended:
        return _call(implementation, inputs.with_slot_offsets())

    if Feature.POSITIONS not in BACKENDS[name].supports:
        result = fast()
        return result._replace(out=checks.poison(result.out, rows))
    return jax.lax.cond(rows.all(), fast, lambda: _call(name, inputs))


def _call(implementation: str, inputs: AttentionInputs) -> Attended:
    backend = BACKENDS[name := _choose(implementation, inputs)]
    if inputs.platform not in backend.platforms:
        raise InputError(
            f"implementation={name!r} does not run on {PLATFORMS[inputs.platform]}. Use 'auto'."
        )
    _check(name, inputs, lambda feature: feature.value)
    return backend.attend(inputs)
