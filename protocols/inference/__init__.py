"""Segments users' own imagery: its files, their labels, tiles, and the masks that come out."""
