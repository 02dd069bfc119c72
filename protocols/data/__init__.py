"""Reads images and labels, finds and indexes splits, and prepares downloads. Nothing here imports torch."""
