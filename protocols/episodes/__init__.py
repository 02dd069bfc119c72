"""Protocols, their folds, and the sampling of episodes. Nothing here imports torch."""
