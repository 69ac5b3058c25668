"""A user function returns what it does in Python or is rejected, and no cache of it is stale."""

import dataclasses
import functools
import json
import math
import pickle
import random
import threading
import time
from _thread import interrupt_main
from typing import NamedTuple

import numpy as np
import pytest
from numba.core.runtime import _nrt_python, rtsys

import fastmc as mc
from fastmc.environments.simulator.fingerprints import fingerprint_objects
from fastmc.environments.simulator.gymnasium_adapter import GymnasiumAdapter
from fastmc.environments.simulator.snapshots import FunctionCopier
from fastmc.kernels.compiler import linking
from problems.small_mdps import make_one_state_mdp
from tests.common import ROOT, assert_within_stderr, run_python

parametrize_compiled = pytest.mark.parametrize("compiled", [True, False])
ITEMS = np.arange(3.0)


def make_bandit(reward, **options):
    """Return a simulator with one step, from state 1, whose reward is ``reward(state, rng)``."""
    return mc.Simulator(lambda rng: 1, lambda s, a, rng: (s, reward(s, rng), True), 1, **options)


def evaluate_uniform(env, **options):
    return mc.evaluate(env, env.uniform_policy(), **{"episodes": 1000, "seed": 0} | options)


@parametrize_compiled
def test_rng_integers_takes_size_as_third_argument(compiled):
    assert_within_stderr(
        evaluate_uniform(
            make_bandit(lambda s, rng: np.sum(rng.integers(1, 7, 2)), compiled=compiled)
        ),
        7,
    )


@parametrize_compiled
def test_step_receives_numeric_label(compiled):
    env = mc.Simulator(
        lambda rng: 0, lambda s, a, rng: (s, a, True), [-1, 0, 1], states=1, compiled=compiled
    )
    assert mc.evaluate(env, {0: -1}, episodes=9).value == -1


def assign_in_one_branch(k, rng):
    if k > 1:
        reward = 1.0
    return reward


REWARD_BY_ERROR_PATTERN = {
    "in Python it returned .*0.5": lambda k, rng: 2**-k,
    "UnboundLocalError": assign_in_one_branch,
    "raised ValueError: math domain error": lambda k, rng: float(math.sqrt(-k) > 1),
    "raised OverflowError": lambda k, rng: k << 64,
    "IndexError": lambda k, rng: ITEMS.flat[k + 4],
}


@pytest.mark.parametrize("message", REWARD_BY_ERROR_PATTERN)
def test_differential_check_rejects_mismatch(message):
    with pytest.raises(ValueError, match=message) as caught:
        evaluate_uniform(make_bandit(REWARD_BY_ERROR_PATTERN[message]))
    assert "step" in str(caught.value)


@parametrize_compiled
def test_parameters_are_read_only(compiled):
    def step(state, action, rng, parameters):
        parameters[0][0] += 1
        return state, 0.0, True

    array = np.zeros(2)
    with pytest.raises((ValueError, TypeError), match="read-only"):
        evaluate_uniform(
            mc.Simulator(lambda rng, _: 0, step, 1, parameters=(array,), compiled=compiled)
        )
    assert not array.any()


def test_step_terminates_on_any_truthy_done():
    env = mc.Simulator(lambda rng: 0, lambda s, a, rng: (s, 1.0, 2), 1, compiled=False)
    assert evaluate_uniform(env, horizon=5).truncated == 0


def test_schedule_must_be_pure_function_of_episode_number():
    env = make_one_state_mdp([(1, 3, True)])
    prediction = mc.predict(env, episodes=99, step_size=lambda n: np.max([1 / n, 0.01]))
    assert prediction.v[0] == pytest.approx(3)
    rates = iter(np.linspace(1, 0, 999))
    with pytest.raises(ValueError, match="must depend only on the episode's number"):
        mc.predict(env, episodes=99, step_size=lambda n: next(rates))


def test_python_simulator_seeds_and_restores_global_generators():
    env = make_bandit(lambda s, rng: random.random() + np.random.random(), compiled=False)
    initial = random.getstate(), np.random.get_state()[1].tolist()
    assert_within_stderr(evaluate_uniform(env), 1)
    assert evaluate_uniform(env) == evaluate_uniform(env) != evaluate_uniform(env, seed=1)
    assert (random.getstate(), np.random.get_state()[1].tolist()) == initial


def test_from_gymnasium_is_repeatable_or_rejected():
    gymnasium = pytest.importorskip("gymnasium")

    class NoisyEnv(gymnasium.Env):
        action_space = observation_space = gymnasium.spaces.Discrete(2)

        def reset(self, seed=None, options=None):
            return 0, {}

        def step(self, action):
            return 0, np.random.random() + self.action_space.sample(), True, False, {}

    class OldGymEnv(NoisyEnv):
        def reset(self, seed=None, options=None):
            return 0

    env = mc.Simulator.from_gymnasium(NoisyEnv())
    assert evaluate_uniform(env) == evaluate_uniform(env)
    assert mc.difference(env, [0, 0], [1, 1], episodes=99, seed=0).value == 0
    with pytest.raises(ValueError, match="different episodes for the same seed"):
        evaluate_uniform(
            mc.Simulator.from_gymnasium(gymnasium.wrappers.NormalizeReward(NoisyEnv()))
        )
    with pytest.raises(ValueError, match="as the old Gym's did"):
        evaluate_uniform(mc.Simulator.from_gymnasium(OldGymEnv()))


CODE_CHANGES = {  # The definitions, step's reward, and a change that doubles the reward.
    "a switch between helpers": (
        "def one(): return 1\ndef two(): return 2\nget_reward = one",
        "get_reward() + 0 * (one() + two())",
        "get_reward = two",
    ),
    "an aliased module": (
        "import types\nalias = module = types.ModuleType('sched')\nmodule.X = 1",
        "alias.X",
        "module.X = 2",
    ),
    "a NumPy integer in a class": (
        "import numpy\nclass C: X = numpy.int64(1)",
        "C.X",
        "C.X = numpy.int64(2)",
    ),
    "a range in a nested class": (
        "class C:\n class D: X = range(1)",
        "len(C.D.X)",
        "C.D.X = range(2)",
    ),
    "a list in a frozendict": ("X = frozendict(a=[1])", "X['a'][0]", "X['a'][0] = 2"),
    "a lazy import": (
        "import sys, types\nmodule = sys.modules['late'] = types.ModuleType('late')\nmodule.X = 1\n"
        "lazy import late\nlazy from math import floor",
        "floor(late.X)",
        "module.X = 2",
    ),
    "a set": ("X = {1}", "len(X)", "X.add(2)"),
}
PYTHON_ONLY_CHANGES = {
    "a cached function": (
        "import functools\nX = 1\n@functools.cache\ndef f(): return X",
        "f()",
        "X = 2; f.cache_clear()",
    ),
    "a function's attribute": ("def f(): return f.x\nf.x = 1", "f()", "f.x = 2"),
    "a Series": (
        "import pandas\nclass C: X = pandas.Series([1])",
        "C.X[0]",
        "C.X = pandas.Series([2])",
    ),
    "an import inside step": (
        "import sys, types\nmodule = sys.modules['inside'] = types.ModuleType('inside')\n"
        "module.X = 1\ndef f():\n import inside\n return inside.X",
        "f()",
        "module.X = 2",
    ),
}


@pytest.mark.parametrize(
    ("name", "compiled"),
    [*((x, False) for x in CODE_CHANGES | PYTHON_ONLY_CHANGES), *((x, True) for x in CODE_CHANGES)],
)
def test_code_change_invalidates_compile_cache_and_store(name, compiled, tmp_path):
    definitions, reward, change = (CODE_CHANGES | PYTHON_ONLY_CHANGES)[name]
    namespace = {"__name__": "user_module"}
    exec(f"{definitions}\ndef step(s, a, rng): return s, {reward}, True", namespace)
    env = mc.Simulator(lambda rng: 0, namespace["step"], 1, compiled=compiled)
    sweep = functools.partial(mc.sweep, "evaluate", {}, env=env, episodes=9, store=tmp_path / "s")
    assert sweep().value.item() == 1
    exec(change, namespace)
    assert sweep().value.item() == 2


@parametrize_compiled
def test_annotations_are_never_evaluated(compiled):
    def step(state: Missing, action, rng) -> Missing:  # noqa: F821
        return state, action, True

    def policy(state: Missing, rng):  # noqa: F821
        return 1

    def allowed(state: Missing, action):  # noqa: F821
        return True

    env = mc.Simulator(lambda rng: 0, step, 2, states=1, allowed=allowed, compiled=compiled)
    assert mc.evaluate(env, policy, episodes=9).value == 1


def test_numpy_is_library_in_any_install_directory(monkeypatch):
    monkeypatch.setattr(np, "__file__", "/layers/python/numpy/__init__.py")
    assert (
        evaluate_uniform(make_bandit(lambda s, rng: np.mean(ITEMS) + np.clip(s, 2, 3))).value == 3
    )


def test_fingerprint_tolerates_missing_unused_lazy_import():
    namespace = {"__name__": "user_module"}
    exec("lazy import absent\ndef step(s, a, rng): return s, absent.X if s else 1, True", namespace)
    assert (
        evaluate_uniform(mc.Simulator(lambda rng: 0, namespace["step"], 1, compiled=False)).value
        == 1
    )


def test_gymnasium_adapter_fingerprint_is_pinned():
    # Stored sweep rows of every Gymnasium simulator have keys that depend on this digest.
    assert fingerprint_objects(GymnasiumAdapter).digest == "fde1a432dad2b6413fcf47dd16a04991"


def test_gymnasium_change_invalidates_store(tmp_path):
    gymnasium = pytest.importorskip("gymnasium")
    cart_pole = gymnasium.make("CartPole-v1")
    env = mc.Simulator.from_gymnasium(
        cart_pole, observe=lambda observation: int(observation[2] > 0), states=2
    )
    arguments = {"env": env, "policy": [0, 1], "episodes": 30, "store": tmp_path / "s"}
    initial = mc.sweep("evaluate", {}, **arguments).value.item()
    cart_pole.unwrapped.gravity = 98.0
    assert mc.sweep("evaluate", {}, **arguments).value.item() < initial - 5


@pytest.mark.slow
def test_dask_worker_rejects_functions_that_differ_from_caller(tmp_path, monkeypatch):
    distributed = pytest.importorskip("distributed")
    (tmp_path / "prices.py").write_text("PRICE = 1\ndef step(s, a, rng): return s, PRICE, True")
    monkeypatch.syspath_prepend(tmp_path)
    import prices

    with distributed.Client(n_workers=1, threads_per_worker=1, dashboard_address=None) as client:
        env = mc.Simulator(lambda rng: 0, prices.step, 1, compiled=False)
        prices.PRICE = 2
        with pytest.raises(ValueError, match="a Dask worker would not run"):
            mc.sweep("evaluate", {}, env=env, episodes=9, client=client)


class Rates(NamedTuple):
    mean: float = 3.0


@dataclasses.dataclass
class Prices:
    price: float = 2.0

    @property
    def double(self):
        return 2 * self.price


# The expected seed below is a hash of this function's name.
def sales(state, action, rng, parameters):
    return state, rng.poisson(parameters[0].mean) * parameters[1].price, True


def test_sweep_seed_and_value_are_independent_of_python_version():
    env = mc.Simulator(lambda rng, _: 0, sales, 1, parameters=(Rates(), Prices()))
    row = mc.sweep("evaluate", {}, env=env, episodes=1000, seed=0).iloc[0]
    assert (row.seed, row.value) == (3569393398932093, pytest.approx(5.99, abs=1e-12))


def test_update_out_of_bounds_write_raises_index_error():
    def update(learner, episode):
        learner.q.flat[10**7] += 1

    with pytest.raises(ValueError, match="IndexError"):
        mc.predict(make_one_state_mdp([(1, 0, True)]), episodes=9, update=update)


def loop_forever_rarely(state, rng):
    if rng.random() < 1e-5:
        while rng.random() < 2:
            state += 1
    return state


def test_keyboard_interrupt_stops_infinite_loop_and_its_thread():
    env = make_bandit(loop_forever_rarely)
    evaluate_uniform(env, episodes=2)
    threading.Timer(0.3, interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        evaluate_uniform(env, episodes=1e8)
    time.sleep(0.5)
    initial = time.process_time()
    time.sleep(0.5)
    assert time.process_time() - initial < 0.25


def test_failed_call_frees_its_arrays():
    def step(state, action, rng):
        return state + 1, state[int(rng.random() < 1e-3) * 99], rng.random() < 0.1

    env = mc.Simulator(lambda rng: np.zeros(3), step, 1)
    _nrt_python.memsys_enable_stats()
    live_allocations = []
    for _ in range(3):
        with pytest.raises(ValueError, match="IndexError"):
            evaluate_uniform(env, episodes=1e5, threads=1)
        stats = rtsys.get_allocation_stats()
        live_allocations.append(stats.alloc - stats.free)
    # The exception's message may stay allocated.
    assert live_allocations[2] - live_allocations[1] < 4


@pytest.mark.parametrize(
    "sizes", [{"actions": 10**9}, {"states": 2**27}, {"states": 2**24, "actions": 99}]
)
def test_simulator_checks_size_limits_before_allocating(sizes):
    with pytest.raises(ValueError, match="16,777,216"):
        mc.Simulator(lambda rng: 0, lambda s, a, rng: (s, 0.0, True), **{"actions": 1} | sizes)


def test_results_pickle_with_unpicklable_functions():
    env = mc.Simulator(lambda rng: 0, lambda s, a, rng: (s, a, True), 2, states=1, compiled=False)
    results = (evaluate_uniform(env), mc.predict(env, [0], episodes=9), mc.control(env, steps=99))
    assert pickle.loads(pickle.dumps(results)) == results


@pytest.mark.slow
def test_cli_loads_file_once_and_redirects_its_prints(tmp_path):
    (tmp_path / "user_module.py").write_text(
        "import fastmc as mc\nprint('loading')\nrule = lambda state, rng: print('acting') or 0\n"
        "env = mc.Simulator(lambda rng: 0, lambda s, a, rng: (s, 3, True), 1, compiled=False)"
    )
    options = "user_module.py:env", "--policy=user_module.py:rule", "--episodes=9", "--json"
    process = run_python("-m", "fastmc", "evaluate", *options, cwd=tmp_path, PYTHONPATH=ROOT)
    assert (json.loads(process.stdout)["value"], process.stderr.count("loading")) == (3, 1)


def test_function_copier_distinguishes_functions_with_reused_ids():
    def make_constant_function(number):
        return lambda: number

    copier = FunctionCopier()
    results = [copier.copy(make_constant_function(number))() for number in range(50)]
    assert results == list(range(50))


@pytest.mark.long
def test_simulator_kernel_loads_from_cache_in_new_process():
    code = """
import fastmc as mc
from examples import queues
mc.evaluate(queues.servers, queues.shortest_queue, horizon=5, episodes=100)
"""
    logs = [run_python("-c", code, cwd=ROOT, NUMBA_DEBUG_CACHE=1).stdout for _ in range(2)]
    assert "data loaded" in logs[1]
    assert "data saved" not in logs[1]


def test_code_digest_distinguishes_arrays_that_resemble_symbols():
    def make_table_simulator(text):
        table = np.frombuffer(text, np.uint8)
        return mc.Simulator(lambda rng: 1, lambda s, a, rng: (s, table[s], True), 1)

    values = [mc.evaluate(make_table_simulator(x), episodes=9).value for x in (b"@a ", b"@b ")]
    assert values == [97, 98]


SOURCE_TEMPLATE = """
from typing import NamedTuple
class Prices(NamedTuple):
    unit: float
def step(state, action, rng, parameters):
    return state, parameters[0].unit * {factor} + action, True
"""


def define_and_evaluate(factor, prices=None):
    """Redefine a simulator as a notebook cell would, and return it with its value."""
    exec(SOURCE_TEMPLATE.format(factor=factor), namespace := {"__name__": "cell"})
    parameters = (prices or namespace["Prices"](2.0),)
    env = mc.Simulator(lambda rng, _: 0, namespace["step"], 2, parameters=parameters)
    return env, mc.evaluate(env, lambda state, rng, _: 1, episodes=9).value


def test_edited_function_is_relinked_without_lowering_helpers(monkeypatch):
    env, value = define_and_evaluate(3)
    assert value == 7
    lowered, original = [], linking.lower_to_ir
    monkeypatch.setattr(linking, "lower_to_ir", lambda *x: lowered.append(x[0]) or original(*x))
    assert (define_and_evaluate(5, env.parameters[0])[1], lowered) == (11, [])
    assert define_and_evaluate(7)[1] == 15
    policies = (lambda state, rng, _: int(state == 0)), (lambda state, rng, _: int(state == 1))
    assert mc.difference(env, *policies, episodes=9).value == 1
