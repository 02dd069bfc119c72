"""Arranges results and profiles into tables, whatever their format."""
