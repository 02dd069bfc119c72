"""Writes `paper/`: the tables that a user describes, figures, their references, and a document that holds them."""
