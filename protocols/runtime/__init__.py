"""Devices, distributed runs, threads, locks and the console. Nothing here knows about data or methods."""
