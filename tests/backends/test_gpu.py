"""The GPU backend. Only the tests marked ``gpu`` need a GPU."""

import _thread
import ctypes
import math
import re
import subprocess
import threading
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import llvmlite.binding as llvm
import numpy as np
import pytest

import fastmc as mc
from examples import queues
from fastmc.backends import gpu, ptx
from fastmc.cli import reference_simulators
from fastmc.kernels.compiler.jit import specialize_kernel
from fastmc.kernels.program import BLOCK_SUM_SYMBOL, run_parts
from fastmc.kernels.random.streams import BLOCK_WORDS
from problems.casino_strategies import COUNTER, S17, SHOE
from problems.devices import has_gpu
from problems.small_mdps import (
    BLACKJACK,
    SOFT_13,
    STICK_20,
    UNIFORM_POLICY,
    make_one_state_mdp,
    make_random_problem,
)
from tests.common import ESTIMATORS, mark_long, run_python

ENV, TARGET, BEHAVIOR = make_random_problem(3)
Sale = namedtuple("Sale", "profit sold")
LAKE, UNIFORM = reference_simulators.make_frozen_lake(), np.full((16, 4), 0.25)


def step_inventory(stock, order, rng):
    sold = min(stock + order, rng.poisson(3.0))
    return stock + order - sold, Sale(2.0 * sold - order + rng.normal(), sold), False


def step_with_remainders(angle, _, rng):
    angle += rng.uniform(-7, 7)
    return angle % 0.7, angle // 0.3 + rng.exponential(), False


def step_with_every_distribution(size, _, rng):
    """Draw with arguments that depend on the state, so that no draw has a precomputed table."""
    counts = rng.poisson(size) + rng.poisson(40 * size) + rng.geometric(1 / (1 + size))
    counts += rng.binomial(9, 1 / (1 + size)) + rng.binomial(900, 1 / (1 + size))
    counts += rng.integers(3, 9) + rng.choice((1, 5, 7), p=(0.2, 0.3, 0.5))
    amounts = rng.gamma(size) + rng.beta(size, 2.0) + rng.lognormal(0.0, size)
    amounts += rng.weibull(size) + rng.pareto(4 + size) + rng.triangular(0.0, size, 3.0)
    return rng.uniform(0.5, 2.0), counts + amounts, False


def step_in_single_precision(angle, _, rng):
    single = np.float32(angle + rng.random())
    return (
        float(np.sin(single)),
        float(np.log(single + np.float32(2)) + single % np.float32(0.3)),
        False,
    )


def step_with_checked_arithmetic(state, _, rng):
    """Use each kind of overflow-checked operation."""
    count, power = state
    draw = rng.integers(1, 7)
    total = abs(-draw) ** (count % 5) + (draw << count % 9) + sum((count, draw)) * draw // 3
    reward = round(math.sqrt(total) * rng.random(), 2) + int(rng.random() * 9)
    return (count + 1, 3 * power), reward + any(rng.random() < 0.2 for _ in range(3)), False


CHECKED_SIMULATOR = mc.Simulator(lambda rng: (0, 1), step_with_checked_arithmetic, 1)
INVENTORY = mc.Simulator(
    lambda rng: 0, step_inventory, 9, states=9, allowed=lambda stock, order: stock + order < 9
)
SINGLE_PRECISION_JOB = partial(
    mc.evaluate, mc.Simulator(lambda rng: 0.0, step_in_single_precision, 1), horizon=5
)
JOBS = {
    "threshold cards": partial(mc.evaluate, BLACKJACK, STICK_20, start=SOFT_13),
    "table cards": partial(mc.evaluate, mc.Blackjack("casino", 1.5, True), BLACKJACK.stick_on(16)),
    "a casino": partial(mc.evaluate, SHOE, S17),
    "a counter": partial(mc.evaluate, SHOE, COUNTER),
    "a shoe that runs out": partial(mc.evaluate, mc.Casino(1, 50, peek=False), COUNTER),
    "on-policy": partial(mc.evaluate, ENV, TARGET, horizon=4),
    "short ratios": partial(mc.evaluate, BLACKJACK, STICK_20, behavior=UNIFORM_POLICY),
    "a simulator": partial(
        mc.evaluate, reference_simulators.make_frozen_lake(), np.full((16, 4), 0.25)
    ),
    "a simulator with loops": partial(
        mc.evaluate, reference_simulators.make_blackjack(), [1] * 100 + [0] * 100
    ),
    "measures": partial(
        mc.evaluate, INVENTORY, INVENTORY.uniform_policy(), horizon=5, start=4, action=1
    ),
    "remainders": partial(
        mc.evaluate, mc.Simulator(lambda rng: 0.0, step_with_remainders, 1), horizon=5
    ),
    "every draw": partial(
        mc.evaluate, mc.Simulator(lambda rng: 1.0, step_with_every_distribution, 1), horizon=2
    ),
    "checked arithmetic": partial(mc.evaluate, CHECKED_SIMULATOR, horizon=5),
    "replicate": partial(mc.replicate, ENV, TARGET, behavior=BEHAVIOR, runs=3),
    "difference": partial(mc.difference, ENV, TARGET, BEHAVIOR),
    "a simulator's difference": partial(mc.difference, LAKE, UNIFORM, [2] * 16),
} | {
    name: partial(mc.evaluate, ENV, TARGET, behavior=BEHAVIOR, gamma=0.9, estimator=name)
    for name in ESTIMATORS
}
LONG_CASES = ["a simulator", "a simulator with loops", "remainders", "a simulator's difference"]
LONG_CASES += ["checked arithmetic", "a casino", "a shoe that runs out", *ESTIMATORS[:-1]]
CASES = [mark_long(name) if name in LONG_CASES else name for name in JOBS]
NON_TERMINATING = make_one_state_mdp([(1e-12, 0, True), (1 - 1e-12, 1, False)])


@pytest.fixture(autouse=True)
def _skip_without_a_gpu(request):
    if request.node.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a GPU")


BARRIER, TERMS = threading.Barrier(BLOCK_WORDS), []


@ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_uint64)
def sum_over_block(term):
    TERMS.append(term)
    BARRIER.wait(60)
    total = sum(TERMS[-BLOCK_WORDS:])
    BARRIER.wait(60)
    return total


def emulate_gpu_threads(_, blocks, start, stop):
    """Run each GPU thread on the CPU. Those of a card kernel's block meet in `sum_over_block`."""
    llvm.add_symbol(BLOCK_SUM_SYMBOL, ctypes.cast(sum_over_block, ctypes.c_void_p).value)
    kernel, part_count = specialize_kernel(run_parts, blocks.program), blocks.program.part_count
    for block in range(start, stop):
        out = np.zeros((part_count, 1, *ptx.get_thread_output_shape(blocks)))
        truncation_counts = np.zeros((part_count, 1), np.int64)
        threads = range(block * part_count, (block + 1) * part_count)
        run_thread = partial(kernel, blocks.job)
        with ThreadPoolExecutor(BLOCK_WORDS) as pool:
            list(pool.map(run_thread, threads, out, truncation_counts, [0] * part_count))
        yield out.reshape(1, *blocks.output_shape), truncation_counts.ravel()


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_emulated_gpu_matches_cpu_bitwise(name, monkeypatch):
    job = JOBS[name]
    monkeypatch.setattr(gpu.GpuBackend, "run_blocks", emulate_gpu_threads)
    for episodes in 1, 7, 1000, 70_013:
        assert job(episodes=episodes, seed=1, device="cuda") == job(episodes=episodes, seed=1)


def capture_ptx(job, monkeypatch):
    """Return the PTX that `job` would load on a GPU."""

    def raise_ptx(_, blocks, *__):
        signature = ptx.get_kernel_signature(blocks.program, blocks.job, len(blocks.output_shape))
        raise StopAsyncIteration(ptx.get_ptx(blocks.program, signature))

    monkeypatch.setattr(gpu.GpuBackend, "run_blocks", raise_ptx)
    with pytest.raises(StopAsyncIteration) as caught:
        job(episodes=1000, device="cuda")
    return caught.value.args[0]


@pytest.mark.parametrize("name", [*CASES, "single precision"])
@pytest.mark.slow
def test_ptx_assembles_without_spills(name, monkeypatch, tmp_path):
    job = JOBS.get(name, SINGLE_PRECISION_JOB)
    pathfinder = pytest.importorskip("cuda.pathfinder")
    (source := tmp_path / "kernel.ptx").write_text(text := capture_ptx(job, monkeypatch))
    assert not re.search(r"\bcall\b|\.extern", text)
    command = [
        pathfinder.find_nvidia_binary_utility("ptxas"),
        "-v",
        "-arch=sm_90",
        source,
        "-o",
        tmp_path / "out",
    ]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert int(re.search(r"(\d+) bytes spill stores", report)[1]) == 0, report


def test_ptx_is_cached_unless_corrupt(monkeypatch, tmp_path):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    compilations, original = [], ptx._compile_to_ptx
    monkeypatch.setattr(
        ptx, "_compile_to_ptx", lambda *arguments: compilations.append(1) or original(*arguments)
    )
    first_ptx = capture_ptx(JOBS["threshold cards"], monkeypatch)
    assert (capture_ptx(JOBS["threshold cards"], monkeypatch), len(compilations)) == (first_ptx, 1)
    next(tmp_path.rglob("*.ptx")).write_text(first_ptx[:-99])
    assert (capture_ptx(JOBS["threshold cards"], monkeypatch), len(compilations)) == (first_ptx, 2)


def test_gpu_rejects_unsupported_calls():
    log = mc.simulate(BLACKJACK, UNIFORM_POLICY, episodes=9, seed=0)
    with pytest.raises(ValueError, match="device must be 'cpu', 'cuda'"):
        JOBS["on-policy"](episodes=9, device="gpu")
    with pytest.raises(ValueError, match="device= does not apply to a log"):
        mc.evaluate(log, device="cuda")
    python_simulator = mc.Simulator(
        lambda rng: 0, lambda s, a, rng: (s, 0, True), 1, states=1, compiled=False
    )
    with pytest.raises(ValueError, match="steps in Python cannot run on a GPU"):
        mc.evaluate(python_simulator, [0], episodes=9, device="cuda")
    with pytest.raises(ValueError, match="control cannot run on a GPU"):
        mc.sweep(mc.control, {}, env=BLACKJACK, episodes=9, device="cuda")


@pytest.mark.parametrize(
    ("prelude", "message"),
    [
        ("", "needs an NVIDIA GPU and its driver"),
        ("sys.modules['cuda.bindings.driver'] = None", "extra [cuda]"),
    ],
)
def test_gpu_never_falls_back_to_cpu(prelude, message):
    pytest.importorskip("cuda.bindings")
    code = f"import sys, fastmc.cli\n{prelude}\nfastmc.cli.run()"
    process = run_python(
        "-c", code, "reference", "--device=cuda", check=False, CUDA_VISIBLE_DEVICES=""
    )
    assert (process.returncode, process.stdout, message in process.stderr) == (1, "", True)


@pytest.mark.gpu
@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_gpu_matches_cpu_bitwise(job):
    for episodes in 1, 7, 1000, 1e8 + 13:
        assert job(episodes=episodes, seed=1, device="cuda:0") == job(episodes=episodes, seed=1)


@pytest.mark.gpu
def test_gpu_reports_rare_overflow():
    env = mc.Simulator(
        lambda rng: 3, lambda s, a, rng: (s, s << 62 * (rng.random() < 1e-6), True), 1
    )
    with pytest.raises(OverflowError, match="the simulator's step raised OverflowError"):
        mc.evaluate(env, episodes=1e8, seed=0, device="cuda")


@pytest.mark.gpu
def test_gpu_matches_cpu_to_rounding_with_logarithms():
    def step(state, action, rng):
        return (
            state,
            rng.normal() + np.cos(rng.exponential()) + rng.poisson(30.0),
            rng.random() < 0.5,
        )

    job = partial(
        mc.evaluate, mc.Simulator(lambda rng: 0, step, 1, states=1), [0], episodes=1e6, seed=0
    )
    assert job(device="cuda").value == pytest.approx(job().value, rel=1e-12)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("env", "policies"),
    [
        (BLACKJACK, {total: BLACKJACK.stick_on(total) for total in range(14, 19)}),
        (LAKE, {"uniform": UNIFORM, "down": [1] * 16, "right": [2] * 16}),
    ],
    ids=["an MDP", "a simulator"],
)
def test_gpu_best_matches_cpu(env, policies):
    job = partial(mc.best, {"policy": policies}, env=env, within=0.002, seed=0)
    assert job(device="cuda") == job()


@pytest.mark.gpu
def test_gpu_matches_cpu_over_many_launches():
    job = partial(JOBS["threshold cards"], episodes=1.5e11, seed=2)
    assert job(device="cuda") == job()


@pytest.mark.gpu
def test_store_keys_ignore_device(tmp_path):
    sweep = partial(
        mc.sweep,
        mc.evaluate,
        {"gamma": [0.5, 0.9, 1]},
        env=BLACKJACK,
        policy=STICK_20,
        episodes=1e6,
        seed=0,
    )
    assert sweep(device="cuda", store=tmp_path / "s.db").result.tolist() == sweep().result.tolist()
    sweep(store=tmp_path / "s.db")
    assert len(mc.read_sweep(tmp_path / "s.db")) == 3


@pytest.mark.gpu
def test_gpu_runs_on_dask_workers():
    distributed = pytest.importorskip("distributed")
    job = partial(JOBS["table cards"], episodes=1e9, seed=0)
    with distributed.Client(n_workers=2, threads_per_worker=1, dashboard_address=None) as client:
        assert job(device="cuda", client=client) == job()


@pytest.mark.gpu
def test_gpu_errors_and_interrupts_propagate_and_free_memory(monkeypatch):
    driver_calls, original = [], gpu._call_driver
    monkeypatch.setattr(
        gpu, "_call_driver", lambda name, *rest: driver_calls.append(name) or original(name, *rest)
    )
    with pytest.raises(ValueError, match="an episode passed the limit"):
        mc.evaluate(NON_TERMINATING, [0], episodes=9, device="cuda")
    nan_simulator = mc.Simulator(
        lambda rng: 0,
        lambda s, a, rng: (s, np.nan if rng.random() < 1e-5 else 0.0, True),
        1,
        states=1,
    )
    with pytest.raises(ValueError, match="step gave a reward that is NaN"):
        mc.evaluate(nan_simulator, [0], episodes=1e7, seed=0, device="cuda")
    with pytest.raises(ValueError, match="allocate"):
        mc.evaluate(queues.servers, queues.shortest_queue, horizon=5, episodes=9, device="cuda")
    with pytest.raises(ValueError, match="no device 'cuda:99'"):
        JOBS["on-policy"](episodes=9, device="cuda:99")
    threading.Timer(2, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        JOBS["threshold cards"](episodes=1e15, device="cuda")
    assert driver_calls.count("cuMemAlloc") == driver_calls.count("cuMemFree") > 0


@pytest.mark.gpu
def test_gpu_matches_cpu_to_rounding_in_single_precision():
    on_cpu, on_gpu = (
        SINGLE_PRECISION_JOB(episodes=1e5, seed=0, device=device) for device in ("cpu", "cuda")
    )
    assert on_gpu.value == pytest.approx(on_cpu.value, abs=on_cpu.stderr / 10)
