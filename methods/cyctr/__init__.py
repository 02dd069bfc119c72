"""CyCTR (Zhang et al., "Few-Shot Segmentation via Cycle-Consistent Transformer", NeurIPS 2021)."""
