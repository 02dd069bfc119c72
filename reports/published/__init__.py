"""Scores that the AgMTR paper prints, for tables to quote. None of them was measured here.

`agmtr.csv` has a line for each table, row, benchmark, K and metric. What the paper calls GFLOPs stands under `macs`,
which is what it counts.
"""

import csv
from collections import defaultdict
from functools import cache
from pathlib import Path

from reports.tabular.measures import Measure

SOURCE = "the AgMTR paper (Bi et al., IJCV)"
TABLE_OF = {"isaid": 1, "pascal": 2, "coco": 3, "pascal2fss1000": 13, "pascal2xray": 13, "pascal2deepglobe": 13}
"""The table with each benchmark's main comparison."""


@cache
def quoted(table: int) -> dict[tuple[str, ...], dict[Measure, float]]:
    """That table's figures, by the cells that describe each row."""
    rows: dict[tuple[str, ...], dict[Measure, float]] = defaultdict(dict)
    with Path(__file__).with_name("agmtr.csv").open(encoding="utf-8", newline="") as file:
        for line in csv.DictReader(file):
            if int(line["table"]) == table:
                folds = line["folds"].split() or [line["value"]] * (table == 13)  # which has one fold
                for fold, value in [(None, line["value"]), *enumerate(folds)]:
                    measure = Measure(line["benchmark"], int(line["shots"]), line["metric"], fold)
                    rows[tuple(line["row"].split("|"))][measure] = float(value)
    return dict(rows)
