"""What a problem returns, and the text that the model reads and writes for it."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from relpos_jax.errors import InputError

SEPARATOR, ANSWER, END = MARKS = ("<sep>", "<answer>", "<eos>")

PARTS = {"i": "in {}", "c": "comp {}", "o": "out {}", "v": "[ {} ]", "r": "re {}"}
"""The letter and the form of each field of a `Step`."""


class Step(NamedTuple):
    """One step of a scratchpad. A part that the problem does not have is None."""

    input: str | None = None
    computation: str | None = None
    output: str | None = None
    variables: str | None = None
    remaining: str | None = None


class Example(NamedTuple):
    """Text with white space between its tokens. `steps` are read only for a scratchpad."""

    prompt: str
    answer: str
    steps: Iterable[Step] = ()


class PositionedExample(NamedTuple):
    """An example that gives each token its position, in place of 0, 1, 2, ...

    `positions` has an integer from 0 up for each token of the prompt, then one for the separator,
    then one for each token of the answer. They may repeat, and come in any order. Decoding is given
    them too, so they must follow from the prompt alone, or they give the answer away.

    >>> PositionedExample("copy a b", "a b", positions=[0, 1, 2, 0, 1, 2]).answer
    'a b'
    """

    prompt: str
    answer: str
    positions: Sequence[int]


def spell(example: Example | PositionedExample, scratchpad: str) -> str:
    """Returns the whole sequence, with the parts of each step that `scratchpad` names.

    >>> spell(Example("add 1 2", "3", [Step("1 2", "1 + 2", "3")]), "co")
    'add 1 2 <sep> comp 1 + 2 out 3 <answer> 3 <eos>'
    """
    working = []
    if scratchpad:
        if isinstance(example, PositionedExample):
            raise InputError(
                f"data.scratchpad is {scratchpad!r}, but a problem that gives positions has no "
                "steps. Leave data.scratchpad empty."
            )
        steps = [_spell_step(step, scratchpad) for step in example.steps]
        if not any(steps):
            raise InputError(
                f"data.scratchpad is {scratchpad!r}, but the example {example.prompt!r} has no "
                "steps with those parts. Leave data.scratchpad empty, or choose other parts."
            )
        working = [" # ".join(steps), ANSWER]
    return " ".join(" ".join([example.prompt, SEPARATOR, *working, example.answer, END]).split())


def is_correct(output: str, target: str) -> bool:
    """Whether the answers match to the last token, the end mark included. A scratchpad is ignored.

    >>> is_correct("out 4 <answer> 3 <eos>", "out 3 <answer> 3 <eos>"), is_correct("3", "3 <eos>")
    (True, False)
    """
    if ANSWER in target:
        return output.partition(ANSWER)[2] == target.partition(ANSWER)[2]
    return output == target


def spaced(items: Iterable[object]) -> str:
    """Returns the items as one token each."""
    return " ".join(map(str, items))


def _spell_step(step: Step, scratchpad: str) -> str:
    return " ".join(
        form.format(text)
        for (letter, form), text in zip(PARTS.items(), step, strict=True)
        if letter in scratchpad and text is not None
    )
