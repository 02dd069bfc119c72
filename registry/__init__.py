"""What the other packages agree on: contracts, registries, settings and stored formats.

Only `registry.network`, `registry.method` and `registry.frame` import torch.
"""

from registry import command  # noqa: F401  imported first, as it makes Ctrl-C safe while the rest is imported
from registry.catalogue import BENCHMARKS, METHODS
from registry.errors import UserError

__all__ = ["BENCHMARKS", "METHODS", "UserError"]

IGNORE = 255
"""The label of pixels that count neither in a loss nor in a score."""
