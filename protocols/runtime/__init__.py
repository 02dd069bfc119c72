"""How networks run on the machine at hand."""
