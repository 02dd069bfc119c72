"""Encoders, layers and losses that several methods share."""
