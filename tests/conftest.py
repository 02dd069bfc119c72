import os
import re

import pytest
import torch

from protocols.prepare import prepare
from tests import layouts, tools


def pytest_configure():
    """Under `pytest -n`, each worker has one core, and so has each process that it starts."""
    if "PYTEST_XDIST_WORKER" in os.environ:
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
        torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests never touch the user's cache, and never download."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FSSBENCH_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv(
            "PYTHONPATH", os.pathsep.join([str(tools.ROOT), os.environ.get("PYTHONPATH", "")]).rstrip(os.pathsep)
        )
        patch.delenv("FSSBENCH_DATA", raising=False)
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def tiles(tmp_path_factory):
    """A small data set in iSAID's layout. Copy it before changing it."""
    return tools.write_tiles(tmp_path_factory.mktemp("tiles"))


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """A folder that holds the other data sets by name. Copy one before changing it."""
    data = tmp_path_factory.mktemp("published")
    for name in ("pascal", "coco", "xray"):
        getattr(layouts, f"write_{name}")(data / name)
    layouts.write_fss(data / "FSS-1000")
    prepare("deepglobe", layouts.write_deepglobe_scene(tmp_path_factory.mktemp("scenes")), data / "deepglobe")
    return data


@pytest.fixture
def bench(tiles, tmp_path):
    return tools.Bench(tiles, tmp_path / "runs")


def pytest_addoption(parser):
    parser.addoption("--method", choices=[*tools.OURS, "none"], help="run only that method's tests, or those of none")


def pytest_collection_modifyitems(config, items):
    """A test is a method's if it is in test_<method>.py or has the method's name in its parameters."""

    def owner(item):
        words = {item.path.stem.removeprefix("test_"), *re.split(r"\W", item.name)}
        return next((name for name in tools.OURS if name in words), "none")

    if wanted := config.getoption("--method"):
        config.hook.pytest_deselected(items=[item for item in items if owner(item) != wanted])
        items[:] = [item for item in items if owner(item) == wanted]
