"""Measures a method's parameters, work, time and memory."""
