"""Output folders: the runs that they hold, the names of those, and merging and reproducing them."""
