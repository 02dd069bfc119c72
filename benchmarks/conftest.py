"""Timings, for `pytest benchmarks`. Each is one cold run, printed as it comes and again with its ratio at the end."""

import resource
import shutil
from collections import defaultdict

import pytest

from protocols.experiment import jobs_for
from protocols.jobs.build import build_model
from protocols.options import Options
from protocols.runtime.device import Hardware

METHODS = ("agmtr", "fptrans", "pfenet", "bam", "apm")
TIMES = defaultdict(dict)


def pytest_addoption(parser):
    parser.addoption("--data", help="a folder of iSAID tiles (default: the demo's scenes, enlarged)")
    parser.addoption("--episodes", type=int, default=300, help="for each seed")


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    """Indexes last from one timing to the next, and superpixels do not."""
    folder = tmp_path_factory.getbasetemp() / "cache"
    monkeypatch.setenv("FSSBENCH_CACHE", str(folder))
    shutil.rmtree(folder / "superpixels", ignore_errors=True)


@pytest.fixture
def prepared(request):
    """Returns a job of the `paper` recipe with random weights, its network on the device, and the hardware."""

    def prepare(method, name="1shot", seeds=1, share=1, stage=None, **settings):
        data = request.config.getoption("--data")
        options = Options(
            data=data or ".",
            folds=(0,),
            seeds=range(seeds),
            episodes=round(share * request.config.getoption("--episodes")),
            recipe="paper",
            settings={"weights": "random", "size": 256} | settings,
        )
        (job,), hardware = jobs_for([method], [f"{'isaid' if data else 'demo'}-{name}"], options), Hardware.of(options)
        network = build_model(job.model, None if stage is None else job.config.stages[stage])
        return job, network.to(hardware.device), hardware

    return prepare


@pytest.fixture
def timed(benchmark, capsys):
    """Times work that returns how many items it did. The first case of a group is the baseline of the others."""

    def run(group, case, work):
        benchmark.group = group
        items = benchmark.pedantic(work, rounds=1)
        TIMES[group][case] = benchmark.extra_info["ms_an_item"] = 1000 * benchmark.stats["min"] / items
        with capsys.disabled():
            print(
                f"\n{group}, {case}: {TIMES[group][case]:.3f} ms, {items / benchmark.stats['min']:.1f} a second",
                flush=True,
            )

    return run


def pytest_terminal_summary(terminalreporter):
    for group, cases in TIMES.items():
        terminalreporter.section(group)
        for case, time in cases.items():
            terminalreporter.line(f"{case:40}{time:12.3f} ms{next(iter(cases.values())) / time:8.2f} ×")
    terminalreporter.line(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GiB")
