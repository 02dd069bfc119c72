"""Few-shot methods, one module or folder each. Each registers itself and is imported only when it is asked for."""
