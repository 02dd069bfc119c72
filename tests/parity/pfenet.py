def settings(case):
    """PASCAL's scales enlarge VGG's grid."""
    return {"size": case["size"]} | ({"scales": "60,30,15,8"} if "layer0.0.bias" in case["layout"] else {})
