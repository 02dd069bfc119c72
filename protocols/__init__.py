"""Data sets, episodes, training, evaluation, and their commands. Methods are reached by name, through `registry`."""
