"""APM (Chen et al., IJCAI 2024), as read from the paper's prose. `docs/methods.md` lists what is our reading."""
