"""Base classes, parts and recipes that several built-in methods share."""
