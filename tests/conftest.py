import gc
import signal

import matplotlib
import pytest
from hypothesis import settings

matplotlib.use("agg")
gc.set_threshold(200_000)  # Compilation allocates many objects, which are slow to traverse.
# A shell starts a background job with SIGINT ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=30)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    from matplotlib import pyplot

    pyplot.close("all")
