"""Kernels keep their buffers on the stack, which is small on some platforms' threads."""

import pytest

from tests.common import ROOT, run_python


@pytest.mark.slow
def test_kernels_fit_in_256_kib_of_stack():
    code = """
import threading, fastmc as mc
from problems.casino_strategies import COUNTER, SHOE
from problems.small_mdps import BLACKJACK, STICK_20, UNIFORM_POLICY, make_random_problem
env, target, behavior = make_random_problem(0)

def run_kernels():
    options = {"episodes": 5000, "threads": 1}
    mc.evaluate(SHOE, COUNTER, **options)
    mc.predict(BLACKJACK, STICK_20, **options)
    mc.predict(BLACKJACK, STICK_20, behavior=UNIFORM_POLICY, **options)
    mc.predict(env, target, behavior=behavior, visits="every", **options)
    print("finished")

run_kernels()  # Compilation needs a large stack.
threading.stack_size(256 << 10)
threading.Thread(target=run_kernels).start()
"""
    assert run_python("-c", code, cwd=ROOT).stdout == "finished\n" * 2
