"""A user's benchmark, from a YAML file or an mmsegmentation config."""
