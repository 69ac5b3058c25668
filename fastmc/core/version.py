"""The versions that results and stores record: the release's and the random streams'."""

lazy from ..kernels.random.streams import STREAM_VERSION

__all__ = ["STREAM_VERSION", "__version__"]

__version__ = "0.4.0.dev0"
