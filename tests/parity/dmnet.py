def settings(case):
    return {"size": case["size"], "width": ..., "grid": ..., "plain_start": ...}
