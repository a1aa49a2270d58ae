"""How the general settings, a rule and the overrides add up to a process's terms."""

import grp
import os

import pytest
import samples
from hypothesis import given
from hypothesis import strategies as st

from ckpttui.model import Override
from ckpttui.model.terms import KEYS, describe_terms
from ckpttui.settings.config import ShareConfig, ShareRule
from ckpttui.share.terms import terms_of
from ckpttui.support.text import GIB, parse_duration, written_duration

OWNER = 1000
CONFIG = ShareConfig(rules=(ShareRule(match=("serve",), priority=2, max_memory=20 * GIB),))


def terms(*overrides, config=CONFIG, sharer_uid=0, **facts):
    process = samples.process(1, **{"command": "serve", "overrides": overrides} | facts)
    return terms_of([process], config, samples.snapshot(process), sharer_uid)


def by_owner(**values):
    return Override("set by ml", author=OWNER, **values)


def test_each_value_names_where_it_came_from():
    found = terms(Override("set by root", exempt=True, at=5, until=8 * 3600), by_owner(priority=1))
    assert describe_terms(found, now=5) == [
        "exempt (set by root, 8 h left)",
        "priority 1 (set by ml)",
        "memory cap 20.0 GiB (rule 1)",
    ]
    assert describe_terms(terms(command="other"), now=0) == ["idle time 10m (the sharer's)"]


VALUES = st.fixed_dictionaries(
    {},
    optional={
        "exempt": st.booleans(),
        "priority": st.integers(-3, 5),
        "idle": st.sampled_from([1.0, 600.0, 7200.0]),
        "max_memory": st.sampled_from([None, GIB, 20 * GIB, 40 * GIB]),
    },
)


@given(st.lists(st.tuples(st.sampled_from([0, OWNER]), VALUES), max_size=5))
def test_nothing_that_an_owner_sets_gives_it_more(written):
    overrides = [Override("set", author=author, **values) for author, values in written]
    found, roots = terms(*overrides), terms(*(x for x in overrides if x.author == 0))
    for key in KEYS:
        assert roots.value(key) is None or found.value(key) <= roots.value(key)


def test_an_owner_may_take_back_what_it_gave():
    found = terms(by_owner(priority=-5))
    assert found.priority == -5
    assert not found.takes_more("priority", 2) and found.takes_more("priority", 3)
    assert terms(by_owner(priority=-5), by_owner(priority=2)).priority == 2


def test_whoever_runs_the_sharer_may_take_more():
    found = terms(by_owner(exempt=True, max_memory=None), sharer_uid=OWNER)
    assert found.exemption and found.max_memory is None


@pytest.mark.parametrize(
    ("selectors", "facts", "exempt"),
    [
        ({"title": ("thesis",)}, {"title": "notebook thesis.ipynb"}, True),
        ({"title": ("thesis",)}, {"title": "notebook a.ipynb", "command": "thesis"}, False),
        ({"title": ("thesis",)}, {}, False),
        ({"title": ("thesis",)}, {"is_forbidden": True}, True),  # it cannot be ruled out
        ({"group": ("77",)}, {"gids": frozenset({5, 77})}, True),
        ({"group": ("77",)}, {"gids": frozenset({5})}, False),
        ({"group": (grp.getgrgid(0).gr_name,)}, {"gids": frozenset({0})}, True),
        ({"group": (f"no-such-group-{os.getpid()}",)}, {"gids": frozenset({0})}, False),
    ],
)
def test_a_rule_selects_by_title_and_by_group(selectors, facts, exempt):
    config = ShareConfig(rules=(ShareRule(exempt=True, **selectors),))
    assert bool(terms(config=config, **facts).exemption) is exempt


@pytest.mark.parametrize("written", ["0.25s", "5s", "90s", "10m", "100m", "2h", "365d"])
def test_a_duration_is_shown_as_it_is_typed(written):
    assert written_duration(parse_duration(written)) == written


@pytest.mark.parametrize(("priority", "until"), [(5, 3600), (1, None)])
def test_an_owners_value_ends_with_the_override_that_allows_it(priority, until):
    found = terms(Override("set by root", priority=9, until=3600), by_owner(priority=priority))
    assert (found.priority, found.origin("priority").until) == (priority, until)
