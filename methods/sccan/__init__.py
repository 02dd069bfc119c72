"""SCCAN (Xu et al., "Self-Calibrated Cross Attention Network for Few-Shot Segmentation", ICCV 2023)."""
