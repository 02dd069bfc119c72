"""Data sets, episodes, training, evaluation, and their commands. Methods are reached by name, through `registry`."""

import registry  # noqa: F401  before any library, as it makes Ctrl-C safe during start-up
