import ast

import pytest

from tests.tools import ROOT, python

ALLOWED = {"registry": set(), "methods": {"registry"}, "protocols": {"registry"}, "reports": {"registry"}}
COMMANDS = {"protocols/run.py", "protocols/check.py", "protocols/profile.py"}


@pytest.mark.parametrize("package", ALLOWED)
def test_imports_point_one_way(package):
    files = list((ROOT / package).rglob("*.py"))
    assert files
    for file in files:
        imported = set()
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.partition(".")[0])
        allowed = (
            ALLOWED[package] | {package} | ({"reports"} if file.relative_to(ROOT).as_posix() in COMMANDS else set())
        )
        assert imported & ALLOWED.keys() <= allowed, file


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
