"""Result files to tables. Nothing here imports torch or runs a model."""
