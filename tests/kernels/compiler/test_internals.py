"""One module imports Numba's private API, and fastmc does not change Numba for other code."""

import re
import tomllib

import pytest

from fastmc.kernels.compiler import internals
from tests.common import ROOT, run_python


def test_internals_is_the_only_importer_of_private_numba_modules():
    private_import = re.compile(r"(from|import) numba\.(?!extending)")
    importers = [
        path.name
        for path in (ROOT / "fastmc").rglob("*.py")
        if private_import.search(path.read_text("utf-8"))
    ]
    assert importers == ["internals.py"]


def test_numba_version_above_maximum_is_rejected_by_pip_and_on_import():
    major, minor = internals.MAX_NUMBA_VERSION
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    assert f"numba>=0.68.1,<{major}.{minor + 1}" in project["dependencies"]
    internals.check_numba_version(f"{major}.{minor}.9")
    with pytest.raises(ImportError, match=f"pip install 'numba<{major}.{minor + 1}'"):
        internals.check_numba_version(f"{major}.{minor + 1}.0rc1")


UNRELATED_NUMBA_CODE = """
import numba
def can_compile(function):
    try:
        numba.njit(function)(1.5)
    except numba.TypingError:
        return False
    return True
print(can_compile(lambda x: float(x > 1)), can_compile(lambda x: np.clip(x, 0, 1)))
"""
FASTMC_CODE = """
import fastmc as mc
mc.Simulator(lambda rng: 0, lambda s, a, rng: (s, float(rng.random() < 0.5), True), 1)
import fastmc.environments.compiler.pipeline, fastmc.api.evaluate
"""


def test_simulator_overloads_do_not_leak_into_other_numba_code():
    before, after = (
        run_python("-c", "import numpy as np\n" + prelude + UNRELATED_NUMBA_CODE).stdout
        for prelude in ("", FASTMC_CODE)
    )
    assert before == after != ""
