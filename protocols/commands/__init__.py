"""The commands that are run only through the `fssbench` script."""
