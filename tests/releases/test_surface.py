"""Whatever surface.txt lists keeps working, and nothing becomes public without being listed."""

import subprocess
import sys

import pytest

from tests.releases import surface


def test_the_list_is_kept_and_is_up_to_date():
    # In a process of its own, since other tests register schemes.
    code = (
        "from tests.releases.surface import *\n"
        "now = present(listed())\n"
        "assert not list(breaks(listed(), now)), list(breaks(listed(), now))\n"
        "assert now == listed(), f'Run `make reference`: {set(now) ^ set(listed())}'"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("actual", "why"),
    [
        ("f(a, b=1, d=3, *, c=2, e=4)", None),
        ("f(a=0, b=1, c=2)", None),
        ("f(a, b=1)", "it has lost c"),
        ("f(a, *, b=1, c=2)", "b has moved"),
        ("f(a, d=3, b=1, *, c=2)", "b has moved"),
        ("f(a, b=1, *, c=3)", "the default of c has changed"),
        ("f(a, b=1, *, c=2, d)", "it now needs d"),
    ],
)
def test_a_breach_is_noticed(actual, why):
    assert surface.breach("f(a, b=1, *, c=2)", actual) == why


def test_what_is_lost_or_changed_is_noticed():
    lost = ["relpos_jax.Shaw.lost", "relpos_jax.models.Lost", "relpos_jax.lost.f", "field any lost"]
    promised = [*lost, "relpos_jax.Shaw(reach)", "relpos train --x = 1"]
    actual = [*surface.python(promised), "relpos train --x = 2"]
    assert list(surface.breaks(promised, actual)) == [
        *(f"{name}: it is gone" for name in lost),
        "relpos_jax.Shaw: it has lost reach",
        "relpos train --x: its default has changed",
    ]


def test_a_hook_is_listed_for_its_base_alone():
    names = set(map(surface.subject, surface.python([])))
    assert "relpos_jax.Scheme.init" in names and "relpos_jax.Shaw.init" not in names
