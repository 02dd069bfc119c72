def settings(case):
    return {"size": case["size"], "width": ..., "grid": ..., "blocks": ..., "target_weight": ...}
