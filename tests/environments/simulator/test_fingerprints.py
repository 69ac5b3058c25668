"""A fingerprint changes with all that a function can read."""

from collections import Counter, OrderedDict, defaultdict
from enum import IntEnum
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest

import fastmc as mc
from fastmc.environments.simulator.fingerprints import fingerprint_objects


def test_sweep_resamples_when_a_default_changes(tmp_path):
    def sweep_prize(default):
        prizes = defaultdict(lambda: default, {0: 0.0})

        def step(state, action, rng):
            return state, prizes[int(rng.random() < 2e-3)], True

        env = mc.Simulator(lambda rng: 0, step, 1, compiled=False)
        return mc.sweep("evaluate", {}, env=env, episodes=5000, seed=0, store=tmp_path / "s")

    first, second = sweep_prize(1.0), sweep_prize(2.0)
    assert second.value.item() == 2 * first.value.item() > 0


def make_subclass(base, number, *arguments):
    return type("Table", (base,), {"get_scale": lambda self: number})(*arguments)


def set_attribute(base, number, *arguments):
    value = type("Table", (base,), {})(*arguments)
    value.scale = number
    return value


def make_member(number):
    class Level(IntEnum):
        LOW = 0

        @property
        def rate(self):
            return number

    return Level.LOW


def make_class(number):
    metaclass = type("Meta", (type,), {"scale": number})
    return metaclass("Settings", (), {})


VARIANTS = {
    "default factory": lambda x: defaultdict([int, float][x]),
    "__missing__": lambda x: type("Table", (dict,), {"__missing__": lambda self, key: x})(),
    "method of a list": partial(make_subclass, list),
    "method of a float": partial(make_subclass, float),
    "attribute of a dict": partial(set_attribute, dict),
    "attribute of a set": partial(set_attribute, set),
    "attribute of a str": partial(set_attribute, str),
    "attribute of a tuple": partial(set_attribute, tuple),
    "property of an IntEnum": make_member,
    "metaclass": make_class,
    "static __call__": lambda x: type("Rule", (), {"__call__": staticmethod(lambda: x)})(),
    "mask": lambda x: np.ma.array([1.0, 2.0], mask=[x, 0]),
    "field names": lambda x: np.zeros(2, [("ab"[x], "f8"), ("ba"[x], "f8")]),
    "dates": lambda x: np.array([x], "datetime64[D]"),
    "0-d array of objects": lambda x: np.array(x, object),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_fingerprint_detects_change(name):
    first, repeated, changed = (fingerprint_objects(VARIANTS[name](x)) for x in (0, 0, 1))
    assert first.digest == repeated.digest != changed.digest
    assert not first.is_opaque


class Point(NamedTuple):
    x: float = 1.0


def test_fingerprint_of_plain_values_is_that_of_earlier_releases():
    level = IntEnum("Level", "LOW HIGH")
    values = {"a": [1, 2.0]}, OrderedDict(b={3}), Counter("aab"), np.eye(2), np.int8(3), level.LOW
    assert fingerprint_objects(values, Point()).digest == "fdaa5b2a5c254f14326c14174de20788"
