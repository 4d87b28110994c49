"""The table of problems, and each split's examples of one."""

import itertools
from collections.abc import Callable, Iterator
from random import Random
from typing import Any

from relpos_jax.data import scan
from relpos_jax.errors import InputError
from relpos_jax.runs import code
from relpos_jax.tasks.algorithmic import arithmetic, coupled, distractors, pcfg, sequences
from relpos_jax.tasks.algorithmic.examples import Example, PositionedExample

Generator = Callable[[Random, int], Example | PositionedExample]
Drawn = Iterator[tuple[int, Example | PositionedExample]]
"""Examples, each with its length."""

GENERATORS: dict[str, Generator] = {
    generator.__name__: generator
    for generator in (
        sequences.copy,
        sequences.copy_twice,
        sequences.copy_same,
        sequences.copy_same_twice,
        sequences.replace,
        sequences.reverse,
        sequences.reverse_twice,
        sequences.reverse_and_back,
        sequences.sort_tokens,
        sequences.sort_numbers,
        arithmetic.addition,
        arithmetic.polynomial,
        arithmetic.summation,
        arithmetic.parity,
        arithmetic.lego,
        pcfg.pcfg,
        distractors.flip_flop,
        distractors.selective_copy,
        distractors.counting,
        distractors.recall,
        coupled.coupled_copy,
        coupled.coupled_reverse,
        coupled.coupled_addition,
        coupled.coupled_unequal,
        coupled.coupled_carries,
        coupled.coupled_nines,
        coupled.coupled_heavy,
    )
}

AT_SEEN_LENGTHS = ("train", "valid", "seen")
VALID_UNSEEN = "valid_unseen"
NOT_TESTS = ("train", "valid", VALID_UNSEEN)


def splits(data: Any) -> dict[str, str]:
    """Returns each split's problem, given the config's `data`."""
    own = [*AT_SEEN_LENGTHS, "unseen"] + [VALID_UNSEEN] * bool(data.valid_length)
    return dict.fromkeys(own, data.problem) | extra_tests(data)


def extra_tests(data: Any) -> dict[str, str]:
    """Returns the further problems that are scored at the unseen lengths, by their split."""
    return {f"extra_{number}": name for number, name in enumerate(_names(data.extra_tests), 1)}


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")] if text else []


def draw(data: Any, split: str) -> Drawn:
    """Returns a split's examples, given the config's `data`. The scratchpad has no say in them."""
    of_split = splits(data)[split]

    def at(lengths: range, stream: str, count: int, problem: str = of_split) -> Drawn:
        if problem == "scan":
            return _scan(data.seed, split, lengths, count)
        return _generate(problem, Random(f"{data.seed} {stream}"), lengths, count)

    seen = range(data.min_length, data.train_length + 1)
    if split == "train":
        others = (at(seen, f"train {x}", data.train_examples, x) for x in _names(data.extra_train))
        return itertools.chain(at(seen, split, data.train_examples), *others)
    if split in AT_SEEN_LENGTHS:
        return at(seen, split, data.valid_examples if split == "valid" else data.test_examples)
    if split == VALID_UNSEEN:
        return at(range(data.valid_length, data.valid_length + 1), split, data.valid_examples)
    if not data.test_lengths:
        return at(range(data.train_length + 1, data.test_length + 1), "unseen", data.test_examples)
    # A length has the same examples whichever others are chosen with it.
    return itertools.chain.from_iterable(
        at(range(x, x + 1), f"unseen {x}", data.test_examples) for x in data.test_lengths
    )


def _generate(name: str, rng: Random, lengths: range, count: int) -> Drawn:
    generator = _find(name)
    for index in range(count):
        length = lengths[index % len(lengths)]
        example = generator(rng, length)
        is_example = isinstance(example, Example | PositionedExample)
        if not is_example or not all(isinstance(x, str) for x in example[:2]):
            raise InputError(
                f"{name} returned {example!r}. Return Example(prompt, answer), from "
                "relpos_jax.tasks.algorithmic, with two strings."
            )
        yield length, example


def _scan(seed: int, split: str, lengths: range, count: int) -> Drawn:
    """SCAN is finite, so its splits share no command: a tenth of the short ones is held out."""
    commands = [
        (length, Example(f"solve {command}", actions))
        for command, actions in scan.commands().items()
        if (length := len(actions.split())) in lengths
    ]
    Random(seed).shuffle(commands)
    held = len(commands) // 20
    shares = {"valid": slice(held), "seen": slice(held, 2 * held), "train": slice(2 * held, None)}
    if not (chosen := commands[shares.get(split, slice(None))][:count]):
        raise InputError(
            f"SCAN has {len(commands)} commands of {lengths[0]} to {lengths[-1]} actions, too few "
            f"for the {split} split. Change data.train_length or data.test_length."
        )
    return iter(chosen)


def _find(name: str) -> Generator:
    if name in GENERATORS:
        return GENERATORS[name]
    if ":" not in name:
        raise InputError(
            f"There is no problem {name!r}; choose from {', '.join(GENERATORS)}, scan, or give "
            "package.module:function."
        )
    if not callable(found := code.resolve(name, "problem")):
        raise InputError(f"The problem {name!r} must be a function of (rng, length).")
    return found
