"""Trains one stage of a recipe."""
