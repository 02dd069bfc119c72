"""AgMTR (Bi et al., "Agent Mining Transformer for Few-shot Segmentation in Remote Sensing", IJCV).

Equation numbers are the paper's. An episode has A + 1 agents: A for parts of the target, then one for the background.
Every residual branch ends in a layer that starts at zero, so the untrained model is a multi-prototype matcher.
"""
