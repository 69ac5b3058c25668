"""The key of the compile cache."""

from fastmc.kernels.compiler import jit
from tests.common import ROOT


def test_source_digest_covers_every_kernel_module():
    expected = {path.resolve() for path in (ROOT / "fastmc" / "kernels").rglob("*.py")}
    assert {path.resolve() for path in jit._SOURCE_PATHS} == expected
