"""Messages and progress bars. They go to standard error, which leaves standard output to the tables."""

import sys
from functools import cache
from typing import Any

from tqdm import tqdm

from protocols.runtime import distributed


def log(message: str) -> None:
    """Prints a line without breaking a progress bar. In a distributed run, only the main process prints."""
    if distributed.IS_MAIN:
        tqdm.write(message, file=sys.stderr)


@cache
def log_once(message: str) -> None:
    """Prints a line, unless this process has printed it already."""
    log(message)


def progress(label: str, total: int, unit: str, *, done: int = 0) -> Any:
    """Returns a progress bar, which is hidden if it has no label. In a log file it is redrawn only twice a minute."""
    interval = 0.2 if sys.stderr.isatty() else 30
    return tqdm(
        desc=label,
        total=total,
        unit=unit,
        initial=done,
        mininterval=interval,
        maxinterval=2 * interval + 10,
        dynamic_ncols=True,
        smoothing=0.05,
        disable=not (label and distributed.IS_MAIN),
    )


def duration(seconds: float) -> str:
    """Returns a rough duration as text, in seconds, minutes, hours or days."""
    for limit, unit, name in ((100, 1, "seconds"), (6000, 60, "minutes"), (172_800, 3600, "hours")):
        if seconds < limit:
            return f"{max(2, round(seconds / unit))} {name}"
    return f"{seconds / 86_400:.0f} days"
