"""Encoders, layers and losses that several methods share."""

VERSION = 1
"""The version of what `vit`, `cnn`, `losses` and `matching` compute, which plug-ins use. See `Network.version`."""
