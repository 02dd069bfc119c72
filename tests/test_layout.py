import ast
from collections import Counter
from functools import cache
from graphlib import TopologicalSorter

import pytest

from tests.tools import ROOT, python

ALLOWED = {"registry": set(), "methods": {"registry"}, "protocols": {"registry"}, "reports": {"registry"}}
COMMANDS = ("run", "check", "prepare", "profile", "predict", "export", "score", "commands", "cli")
ORDER = (
    "options", "checkpoints", "runtime", "data", "benchmark", "benchmarks", "episodes", "pipeline", "training",
    "evaluation", "jobs", "profiling", "outputs", "experiment", "inference", "studies", "arguments", *COMMANDS,
)  # fmt: skip
"""The parts of `protocols`. Each imports only those before it."""
MODULES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
    for package in ALLOWED
    for file in (ROOT / package).rglob("*.py")
}


@cache
def imports_of(module):
    """Our modules that it imports anywhere, even within a function or for types alone."""
    names = set()
    for node in ast.walk(ast.parse(MODULES[module].read_bytes())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            inner = {f"{node.module}.{alias.name}" for alias in node.names}
            names |= inner if inner <= MODULES.keys() else {node.module, *inner}
    return names & MODULES.keys()


def part(module):
    return [*module.split("."), ""][1]


def test_packages_import_one_way():
    for module in MODULES:
        package = module.partition(".")[0]
        allowed = ALLOWED[package] | {package} | ({"reports"} if part(module) in COMMANDS else set())
        assert {name.partition(".")[0] for name in imports_of(module)} <= allowed, module


def test_the_parts_of_protocols_import_only_those_before_them():
    for module in (name for name in MODULES if name.startswith("protocols.")):
        used = {part(name) for name in imports_of(module) if name.startswith("protocols.")}
        assert used <= {*ORDER[: ORDER.index(part(module)) + 1]}, module


def test_no_import_cycle():
    # A package's __init__ only hands on what its modules define.
    graph = {module: imports_of(module) for module in MODULES if module not in ALLOWED}
    assert {*TopologicalSorter(graph).static_order()} >= graph.keys()


def test_no_folder_of_protocols_has_over_15_modules():
    assert max(Counter(file.parent for name, file in MODULES.items() if name.startswith("protocols")).values()) <= 15


def imported_by(*arguments):
    process = python("-X", "importtime", "-m", *arguments)
    assert process.returncode == 0, process.stderr[-2000:]
    return {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}


@pytest.mark.parametrize("flag", ["--help", "--list"])
def test_help_and_listing_import_no_network_library(flag):
    assert imported_by("protocols.run", flag) & {"torch", "mmengine", "pydantic"} == {"pydantic"}


def test_a_finished_run_and_its_tables_need_no_torch(bench):
    assert python("-m", "protocols.run", *bench.argv("baseline")).returncode == 0
    assert "torch" not in imported_by("protocols.run", *bench.argv("baseline"))
    assert "torch" not in imported_by("reports.tables", bench.out)
