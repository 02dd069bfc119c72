"""Loads, augments, encodes and caches the images of episodes, for training and evaluation alike."""
