def settings(case):
    return {"size": case["size"], "width": 256}
