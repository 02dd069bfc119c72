"""HDMNet (Peng et al., "Hierarchical Dense Correlation Distillation for Few-Shot Segmentation", CVPR 2023)."""
