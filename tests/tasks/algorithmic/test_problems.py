"""Every answer and scratchpad against a solver that has only the prompt's text."""

import collections
import re
from random import Random

import pytest

from relpos_jax.data import text
from relpos_jax.errors import InputError
from relpos_jax.tasks import algorithmic
from relpos_jax.tasks.algorithmic import Example, Step, examples, pcfg, problems

SPLITS = ("train", "valid", "seen", "unseen")


def value(tokens, **names):
    """Python's own arithmetic."""
    return eval(tokens.replace(" ", "").replace("xor", "^"), {}, names)


def digits(number):
    return " ".join(str(number))


def backwards(body):
    return " ".join(reversed(body.split()))


def same(body, times):
    assert len(set(body.split())) == 1
    return " ".join([body] * times)


def replace(body):
    old, _, new, _, items = body.split(" ", 4)
    assert old != new
    return same(items, 1).replace(old, new)


def polynomial(body):
    assignment, terms = body.split(":")
    return str(value(terms, x=value(assignment.removeprefix("x ="))) % 10)


def lego_values(body):
    values = {}
    for clause in body.split(" then ")[0].split(" , "):
        exec(clause, {}, values)
    return values


def solve_pcfg(expression):
    """A stack machine that reads from the right, where the product recurses from the left."""
    stack = []
    for piece in reversed(re.findall(r"[a-z_]+|[A-Z][A-Z\d ]*\d", expression)):
        if piece[0].isupper():
            stack.append(collections.deque(piece.split()))
            continue
        top = stack[-1]
        match piece:
            case "reverse":
                top.reverse()
            case "shift":
                top.rotate(-1)
            case "swap_first_last":
                top[0], top[-1] = top[-1], top[0]
            case "repeat":
                top *= 2
            case "echo":
                top.append(top[-1])
            case "append":
                top.extend(stack.pop(-2))
            case "prepend":
                top.extendleft(reversed(stack.pop(-2)))
            case "remove_first" | "remove_second":
                stack.pop(-1 if piece == "remove_first" else -2)
            case _:
                assert piece == "copy"
    [result] = stack
    return " ".join(result)


def count(body):
    value = 0
    for step in body.split():
        value = {"reset": 0, "+1": value + 1, "pass": value}[step]
    return str(value)


def items(body):
    return len(body.split())


def parts(separator):
    return lambda body: body.count(separator) + 1


# For each problem, the answer and the length, from the prompt less its first word.
SOLVERS = {
    "copy": (str, items),
    "copy_twice": (lambda b: f"{b} next {b}", items),
    "copy_same": (lambda b: same(b, 1), items),
    "copy_same_twice": (lambda b: same(b, 2), items),
    "replace": (replace, lambda b: items(b.split(":")[1])),
    "reverse": (backwards, items),
    "reverse_twice": (lambda b: f"{backwards(b)} next {backwards(b)}", items),
    "reverse_and_back": (lambda b: f"{backwards(b)} next {b}", items),
    "sort_tokens": (lambda b: " ".join(sorted(b.split(), key=lambda s: int(s[1:]))), items),
    "sort_numbers": (lambda b: " , ".join(map(digits, sorted(value(f"[{b}]")))), parts(",")),
    "addition": (lambda b: digits(value(b)), lambda b: max(map(items, b.split("+")))),
    "polynomial": (polynomial, parts("+")),
    "summation": (lambda b: str(value(b))[-1], parts("+")),
    "parity": (lambda b: ["yes", "no"][b.count("1") % 2], items),
    "lego": (lambda b: f"{lego_values(b)[b[-1]]:+}", lambda b: len(lego_values(b))),
    "flip_flop": (lambda b: re.findall(r"write (.)", b)[-1], lambda b: b.count("ignore")),
    "selective_copy": (lambda b: " ".join(re.findall(r"s\d+", b)), lambda b: b.count("_")),
    "counting": (count, lambda b: b.count("pass")),
    "recall": (lambda b: " ".join(sorted(re.findall(r"[a-f] \d", b))), lambda b: b.count("s")),
    "pcfg": (solve_pcfg, lambda b: len(re.findall("[a-z_]+", b))),
}


def sample(name, lengths=(1, 2, 3, 8, 40)):
    """Yields each example's length, its prompt less the first word, its answer and its steps."""
    rng = Random(0)
    for length in lengths * 40:
        if (name, length) != ("lego", 1):
            prompt, answer, steps = problems.GENERATORS[name](rng, length)
            yield length, prompt.split(" ", 1)[1], answer, list(steps)


def data(**fields):
    section = algorithmic.defaults().data
    section.update(fields)
    return section


@pytest.mark.parametrize("name", [x for x in problems.GENERATORS if "coupled" not in x])
def test_answers_and_lengths_are_a_solver_s(name):
    solve, measure = SOLVERS[name]
    drawn = list(sample(name))
    assert [(n, answer) for n, _, answer, _ in drawn] == [
        (measure(body), solve(body)) for _, body, _, _ in drawn
    ]
    assert len({body for _, body, _, _ in drawn}) > 80
    assert drawn == list(sample(name))


@pytest.mark.parametrize("name", ["productivity/test", "pcfgset/dev"])
def test_pcfg_means_what_the_published_data_does(data_dir, name):
    sources, targets = (text.read_lines(data_dir / f"pcfg/{name}.{x}.gz") for x in ("src", "tgt"))
    assert list(map(pcfg.interpret, sources)) == targets == list(map(solve_pcfg, sources))
    ours = " ".join(body for _, body, _, _ in sample("pcfg", (20, 40)))
    assert set(ours.split()) == set(" ".join(sources).split())


def test_scan_is_the_published_data_in_disjoint_splits(data_dir):
    section = data(problem="scan", train_length=25, test_length=48, test_examples=10_000)
    splits = [list(problems.draw(section, split)) for split in SPLITS]
    assert list(map(len, splits)) == [15998, 888, 888, 3136]
    files = (data_dir / f"scan/length_split/tasks_{x}_length.txt.gz" for x in ("train", "test"))
    ours = [f"IN: {e.prompt[6:]} OUT: {e.answer}" for split in splits for _, e in split]
    assert sorted(ours) == sorted(line for file in files for line in text.read_lines(file))
    for split, is_long in zip(splits, [False, False, False, True], strict=True):
        assert all(n == items(e.answer) and (n > 25) == is_long for n, e in split)
    with pytest.raises(InputError, match="0 commands of 49 to 60 actions"):
        problems.draw(data(problem="scan", train_length=48, test_length=60), "unseen")


def test_splits_are_even_over_their_lengths_and_follow_the_seed():
    def draw(split, **fields):
        sizes = {"train_examples": 9, "valid_examples": 6, "test_examples": 6, **fields}
        return list(
            problems.draw(data(min_length=4, train_length=6, test_length=8, **sizes), split)
        )

    lengths = {split: [n for n, _ in draw(split)] for split in SPLITS}
    seen = [4, 5, 6]
    assert lengths == {"train": seen * 3, "valid": seen * 2, "seen": seen * 2, "unseen": [7, 8] * 3}
    assert len({example for split in SPLITS for example in draw(split)}) == 27
    assert draw("seen") == draw("seen", train_examples=99) != draw("seen", seed=1)


def test_longer_validation_examples_leave_the_other_splits_alone():
    sizes = {"train_length": 4, "test_length": 9, "valid_examples": 5, "train_examples": 9}
    plain, longer = data(**sizes), data(valid_length=6, **sizes)
    drawn = list(problems.draw(longer, "valid_unseen"))
    assert [n for n, _ in drawn] == [6] * 5 and not set(drawn) & set(
        problems.draw(longer, "unseen")
    )
    for split in SPLITS:
        assert list(problems.draw(plain, split)) == list(problems.draw(longer, split))


def test_addition_is_even_over_the_sizes_of_its_operands():
    bodies = (body for _, body, _, _ in sample("addition", (3,) * 25))
    sizes = collections.Counter(tuple(map(items, body.split("+"))) for body in bodies)
    assert sizes.keys() == {(1, 3), (2, 3), (3, 3), (3, 2), (3, 1)}
    assert all(150 < count < 250 for count in sizes.values())


def holds(equation, **names):
    return len({value(side, **names) for side in equation.split("=")}) == 1


def test_addition_s_steps_keep_the_sum():
    for length, body, answer, steps in sample("addition"):
        written, carry = "", "0"
        for step in steps:
            assert step.computation.startswith(f"{step.input.replace(' ', ' + ')} + {carry} =")
            assert holds(step.computation)
            written, carry = step.output + written, step.variables.removeprefix("carry ")
            rest = sum(int("0" + side.replace(" ", "")) for side in step.remaining.split("+"))
            assert int(f"{rest + int(carry)}{written}") == value(body)
        assert digits(written) == answer and len(steps) >= length


@pytest.mark.parametrize("name", ["summation", "polynomial", "parity"])
def test_the_steps_of_a_running_total(name):
    joint, modulus = (" ", 2) if name == "parity" else (" + ", 10)
    for _, body, _, steps in sample(name):
        start, _, rest = body.rpartition(": ")
        x, total = value(start[3:] or "0"), 0
        for step in steps:
            assert rest == joint.join(filter(None, [step.input, step.remaining]))
            term, rest = value(step.input, x=x), step.remaining
            output = {"summation": total + term, "polynomial": term, "parity": (total + term) % 2}
            # A negative base is written without brackets.
            computation = re.sub(r"(- \d) \*\*", r"(\1) **", step.computation)
            assert holds(f"{computation} = {step.output} = {output[name]}")
            total = (total + term) % modulus
            assert step.variables.endswith(f" {total}")
        assert not rest


@pytest.mark.parametrize(("name", "joint"), [("sort_tokens", " "), ("sort_numbers", " , ")])
def test_sorting_swaps_the_least_item_to_the_front(name, joint):
    for _, body, answer, steps in sample(name):
        row = body.split(joint)
        for i, step in enumerate(steps):
            assert step.input == row[i]
            least = row.index(step.output, i)
            row[i], row[least] = row[least], row[i]
            assert step.remaining == joint.join(row[i + 1 :])
        assert joint.join(row) == answer == joint.join(step.output for step in steps)


def test_lego_s_steps_stop_at_a_variable_in_the_second_half():
    for length, body, _, steps in sample("lego"):
        values, clauses = lego_values(body), body.split(" then ")[0].split(" , ")
        assert steps[-1].input == body[-1] and len(steps) - 1 >= length / 2
        for i, step in enumerate(steps):
            assert step.input == clauses[i][0] and step.remaining == " , ".join(clauses[i + 1 :])
            assert holds(f"{step.input} = {step.computation} = {step.output}", **values)


@pytest.mark.parametrize(
    ("parts", "working"),
    [
        ("", ""),
        ("icovr", "in a comp b out c [ d ] re e # in f out g re <answer> "),
        ("iov", "in a out c [ d ] # in f out g <answer> "),
        ("co", "comp b out c # out g <answer> "),
    ],
)
def test_each_part_of_a_scratchpad_has_its_switch(parts, working):
    example = Example("p  q", "z", [Step(*"abcde"), Step("f", output="g", remaining="")])
    assert examples.spell(example, parts) == f"p q <sep> {working}z <eos>"


@pytest.mark.parametrize(
    ("output", "target", "correct"),
    [
        ("1 2 <eos>", "1 2 <eos>", True),
        ("1 2", "1 2 <eos>", False),
        ("1 2 2 <eos>", "1 2 <eos>", False),
        ("x <answer> 1 <eos>", "1 <eos>", False),
        ("y y <answer> 1 <eos>", "x <answer> 1 <eos>", True),
        ("x <answer> 2 <answer> 1 <eos>", "x <answer> 1 <eos>", False),
        ("1 <eos>", "x <answer> 1 <eos>", False),
    ],
)
def test_only_the_whole_answer_counts(output, target, correct):
    assert examples.is_correct(output, target) == correct
