"""A job is one method on one fold: its settings, its checkpoints, and the work that trains and scores it."""
