"""Timings, for `pytest benchmarks`. Each is one cold run, and the summary gives it for each item, with its ratio."""

import resource
from collections import defaultdict

import pytest

TIMES = defaultdict(dict)


def pytest_addoption(parser):
    parser.addoption("--data", help="a folder of iSAID tiles (default: the demo's scenes, enlarged)")
    parser.addoption("--episodes", type=int, default=300, help="for each seed")


@pytest.fixture
def timed(benchmark):
    """Times work that returns how many items it did. The first case of a group is the baseline of the others."""

    def run(group, case, work):
        benchmark.group = group
        items = benchmark.pedantic(work, rounds=1)
        TIMES[group][case] = benchmark.extra_info["ms_an_item"] = 1000 * benchmark.stats["min"] / items

    return run


def pytest_terminal_summary(terminalreporter):
    for group, cases in TIMES.items():
        terminalreporter.section(group)
        for case, time in cases.items():
            terminalreporter.line(f"{case:40}{time:12.3f} ms{next(iter(cases.values())) / time:8.2f} ×")
    terminalreporter.line(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GiB")
