"""How much earlier text a prediction sees, and which position schemes can be given that much."""

from typing import NamedTuple

from ml_collections import ConfigDict

from relpos_jax.models import Architecture
from relpos_jax.schemes import Scheme

RESTARTS = (
    "This scheme adds absolute positions, which restart in every segment, so tokens in the memory "
    "repeat the positions of new ones. Perplexities with memory are valid, but of that model."
)


class Context(NamedTuple):
    """Text is read `segment` tokens at a time, each layer also seeing `memory` earlier ones."""

    segment: int
    memory: int


def of_training(config: ConfigDict) -> Context:
    return Context(config.data.segment_length, config.data.memory_length)


def of_evaluation(config: ConfigDict) -> dict[str, Context]:
    """Returns the contexts by name. Without memory the segment grows; with it, the memory does."""
    segment, memory = of_training(config)
    factors = config.evaluation.contexts
    return {
        **{f"no_memory_{f}x": Context(f * segment, 0) for f in factors},
        **{f"memory_{f}x": Context(segment, f * (segment + memory) - segment) for f in factors},
    }


def obstacle(scheme: Scheme, context: Context) -> str | None:
    """Says why the scheme cannot read text in this context, if it cannot."""
    if any(part.needs_edges for part in scheme.parts):
        return "a graph scheme needs edges, and running text has none"
    if scheme.length_limit is not None and context.segment > scheme.length_limit:
        return (
            f"the scheme has positions for {scheme.length_limit} tokens, and a segment has "
            f"{context.segment}"
        )
    if context.memory and any(part.keeps_offsets is False for part in scheme.parts):
        return "a memory needs consecutive positions, and the scheme spreads them out"
    return None


def possible(scheme: Scheme, config: ConfigDict) -> list[Context]:
    """The context of training, and those of evaluation that the scheme can read in."""
    named = (x for x in of_evaluation(config).values() if not obstacle(scheme, x))
    return list(dict.fromkeys([of_training(config), *named]))


def notes(arch: Architecture, config: ConfigDict) -> list[str]:
    """What a reader of the perplexities has to know."""
    obstacles = {name: obstacle(arch.position, x) for name, x in of_evaluation(config).items()}
    found = [f"There is no perplexity for {name}: {x}." for name, x in obstacles.items() if x]
    if any(context.memory for context in possible(arch.position, config)):
        found += [RESTARTS] * arch.position.is_absolute(arch.features)
    return found
