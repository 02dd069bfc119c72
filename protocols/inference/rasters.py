"""The reader of `predict`'s images, which it shares with benchmarks."""

from protocols.data.rasters import Reading, opened

__all__ = ["Reading", "opened"]
