"""Turns episodes into predictions, pixel counts and result files."""
