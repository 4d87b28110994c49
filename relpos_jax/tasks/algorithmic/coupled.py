"""Problems in which tokens that belong together share a position (Cho et al. 2024).

Which tokens those are is knowledge of the task. Every position follows from the prompt alone, so
none gives the answer away. Numbers are lists of digits, since Python prints no int of over 4,300.
"""

from random import Random

from relpos_jax.tasks.algorithmic import sequences
from relpos_jax.tasks.algorithmic.examples import PositionedExample, spaced


def coupled_copy(rng: Random, length: int) -> PositionedExample:
    """An item and its copy share a position."""
    prompt, answer, _ = sequences.copy(rng, length)
    return PositionedExample(prompt, answer, [*range(length + 1)] * 2)


def coupled_reverse(rng: Random, length: int) -> PositionedExample:
    """So do an item and its mirror image, which makes the answer's positions count down."""
    prompt, answer, _ = sequences.reverse(rng, length)
    return PositionedExample(prompt, answer, [*range(length + 2), *range(length, 0, -1)])


def coupled_addition(rng: Random, length: int) -> PositionedExample:
    """Both operands have `length` digits."""
    return _sum(_number(rng, length), _number(rng, length))


def coupled_unequal(rng: Random, length: int) -> PositionedExample:
    """One operand has `length` digits, and the other any smaller number of them. 0 has none."""
    return _sum(*rng.sample([_number(rng, length), _number(rng, rng.randrange(length))], 2))


def coupled_carries(rng: Random, length: int) -> PositionedExample:
    """The units add up to 10 and every other column to 9, so one carry runs through them all."""
    first = [*_number(rng, length - 1), rng.randint(1, 9)]
    return _sum(first, [*(9 - digit for digit in first[:-1]), 10 - first[-1]])


def coupled_nines(rng: Random, length: int) -> PositionedExample:
    """99...9 plus one digit from 1 to 9, in either order. A length has only 18 such sums."""
    return _sum(*rng.sample([[9] * length, [rng.randint(1, 9)]], 2))


def coupled_heavy(rng: Random, length: int) -> PositionedExample:
    """Each digit is turned into a 9 with even odds.

    9 + 9 + 1 alone writes a 9 and carries, and a model may learn that last or never: among random
    digits it is one column in 200.
    """
    return _sum(*([rng.choice((x, 9)) for x in _number(rng, length)] for _ in range(2)))


def _number(rng: Random, size: int) -> list[int]:
    return [rng.randint(1, 9), *rng.choices(range(10), k=size - 1)] if size else []


def _sum(first: list[int], second: list[int]) -> PositionedExample:
    """Pads the operands to one size, and the sum, which is written units first, to a digit more.

    The digits of 10^s have position s + 1, and the three other tokens have 0.

    >>> _sum([9, 6], [7])
    PositionedExample(prompt='add 9 6 + 0 7', answer='3 0 1', positions=[0, 2, 1, 0, 2, 1, 0, 1, 2, 3])
    """  # noqa: E501
    size = max(len(first), len(second))
    first, second = ([0] * (size - len(digits)) + digits for digits in (first, second))
    answer, carry = [], 0
    for x, y in zip(reversed(first), reversed(second), strict=True):
        carry, digit = divmod(x + y + carry, 10)
        answer.append(digit)
    of_operand = [0, *range(size, 0, -1)]
    return PositionedExample(
        f"add {spaced(first)} + {spaced(second)}",
        spaced([*answer, carry]),
        [*of_operand, *of_operand, *range(size + 2)],
    )
