"""Seeds, saves and restores the random generators that users' Python code may draw from.

Each function covers the global generators of `random` and `np.random`, and `user_generators`.
"""

import pickle
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

type RandomGenerator = random.Random | np.random.Generator | np.random.RandomState

GENERATOR_TYPES = random.Random | np.random.Generator | np.random.RandomState
_RANDOM_MODULES = ("random.", "_random.", "secrets.", "numpy.random.")


def is_random_source(value: object) -> bool:
    """Return whether `value` is a module for random numbers, or comes from one."""
    owner = getattr(value, "__self__", None)
    owner = value if owner is None else owner
    if isinstance(owner, ModuleType):
        name = owner.__name__
    else:
        name = getattr(owner, "__module__", None) or type(owner).__module__
    return isinstance(name, str) and f"{name}.".startswith(_RANDOM_MODULES)


def _list_seedable(
    user_generators: Sequence[RandomGenerator],
) -> list[RandomGenerator | ModuleType]:
    """Return the two global generators, and those of `user_generators` that have a state."""
    stateful = (x for x in user_generators if not isinstance(x, random.SystemRandom))
    return [random, np.random, *stateful]


def _iterate_states(
    user_generators: Sequence[RandomGenerator],
) -> Iterator[tuple[Callable[[Any], object], object]]:
    """Yield `(set_state, state)` for each seedable generator."""
    for generator in _list_seedable(user_generators):
        if isinstance(generator, np.random.Generator):
            bit_generator = generator.bit_generator
            yield partial(setattr, bit_generator, "state"), bit_generator.state
        elif isinstance(generator, random.Random) or generator is random:
            yield generator.setstate, generator.getstate()
        else:
            yield generator.set_state, generator.get_state(legacy=False)


def serialize_generator_states(user_generators: Sequence[RandomGenerator]) -> bytes:
    """Return bytes that change whenever a global generator or one of `user_generators` draws."""
    return pickle.dumps([state for _, state in _iterate_states(user_generators)])


@contextmanager
def preserve_generator_states(user_generators: Sequence[RandomGenerator]) -> Iterator[None]:
    """Restore the global generators and `user_generators` when the block exits."""
    saved_states = list(_iterate_states(user_generators))
    try:
        yield
    finally:
        for set_state, state in saved_states:
            set_state(state)


def seed_generators(user_generators: Sequence[RandomGenerator], rng: np.random.Generator) -> None:
    """Seed the global generators and `user_generators` with independent draws from `rng`."""
    generators = _list_seedable(user_generators)
    seeds = rng.integers(2**32, size=(len(generators), 2), dtype=np.uint32)
    for generator, seed in zip(generators, seeds, strict=True):
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        elif isinstance(generator, random.Random) or generator is random:
            generator.seed(int(seed.view(np.uint64)[0]))
        else:
            generator.seed(seed)
