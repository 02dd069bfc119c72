"""Generated data, and small versions of every method, shared by the tests."""

import csv
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import rasterio
import torch
from PIL import Image

from methods.layers.cnn import CNN
from protocols.experiment import jobs_for
from protocols.options import Options
from protocols.pipeline.loader import inspect
from protocols.run import main, run
from registry import METHODS
from registry.method import Episodes
from registry.network import Task

ROOT = Path(__file__).resolve().parent.parent
REAL = ROOT.parent / "shared" / "data"
needs_real_data = pytest.mark.skipif(not REAL.is_dir(), reason="the real samples are not beside the checkout")
OURS = sorted(name for name, entry in METHODS.entries.items() if entry.module.startswith("methods."))
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SIDE = 64
SMALL = {
    "asgnet": {"width": 32},
    "cyctr": {"width": 32},
    "dcpnet": {"width": 32},
    "dmnet": {"width": 32, "grid": 8, "plain_start": True},  # or else few cells lie near its thresholds
    "hdmnet": {"width": 32},
    "hsnet": {"plain_start": True},
    "ntrenet": {"width": 32, "plain_start": True},
    "r2net": {"width": 32},
    "scl": {"width": 32},
    # Unweighted, its sigmoids saturate on background at the rate with which the tests overfit.
    "sccan": {"width": 32, "grid": 16, "blocks": 2, "target_weight": 6},
}
"""Settings that narrow the heads which a small backbone leaves large, or that shorten their training."""
PLACE = {"crs": "EPSG:32633", "transform": rasterio.Affine(0.5, 0, 400_000, 0, -0.5, 5_000_000)}


def small(method):
    """Settings that make a method quick, with random weights."""
    on_vit = "depth" in METHODS.get(method).Settings.model_fields
    encoder = {"backbone": "test_vit", "depth": 2} if on_vit else {"backbone": "test_resnet"}
    return {"weights": "random", "size": SIDE, **encoder, **SMALL.get(method, {})}


def build(method, shots=1, *, awake=True, **settings):
    """A small method. If `awake`, layers that start at zero get noise, so that every branch has an effect."""
    cls = METHODS.get(method)
    network = cls(cls.Settings.parse(small(method) | settings), Task(shots, 10))
    for parameter in network.parameters():
        if awake and not parameter.any():
            torch.nn.init.normal_(parameter, std=0.5 if parameter.ndim == 1 else 0.05)
    for encoder in network.encoders():
        if isinstance(encoder, CNN):  # without true statistics, a random CNN's features all but vanish
            torch.nn.Module.train(encoder)
            for _ in range(40):
                encoder.high(encoder.middle(scenes(2)[0])[1])
    return network.eval()


def without_dropout(network):
    for module in network.modules():
        if isinstance(module, torch.nn.Dropout | torch.nn.Dropout2d):
            module.p = 0
    return network


def scenes(count, seed=0, side=SIDE):
    """(N, 3, H, W) images, each with a reddish rectangle among coloured blocks, and their (N, H, W) masks."""
    random = np.random.RandomState(seed)
    images, masks = (
        0.6 * random.rand(count, 3, side // 4, side // 4).repeat(4, 2).repeat(4, 3),
        np.zeros((count, side, side), np.uint8),
    )
    for image, mask in zip(images, masks, strict=True):
        top, left, height, width = *random.randint(0, side // 2, 2), *random.randint(side // 4, side // 2, 2)
        mask[top : top + height, left : left + width] = 1
        image[0] += 0.4 * mask
    return torch.from_numpy(images).float(), torch.from_numpy(masks)


def episodes_of(method, queries, supports, masks, unlabelled=None, seeds=None):
    """Runs the contract's steps by hand on (B, …) queries, (B, K, …) supports and masks, and (B, U, …) others."""

    def by_episode(features):
        return {name: tensor.unflatten(0, (len(queries), -1)) for name, tensor in features.items()}

    others = {}
    if unlabelled is not None and method.unlabelled.count:
        images = unlabelled.flatten(0, 1)
        found = [inspect(method, (255 * image).byte().permute(1, 2, 0).numpy()) for image in images]
        pad = torch.nn.utils.rnn.pad_sequence
        inspected = {name: pad([torch.from_numpy(each[name]) for each in found], True) for name in found[0]}
        others = by_episode(method.as_unlabelled(method.encode(images), inspected))
    sizes = {"size": torch.tensor(queries.shape[-2:]).expand(len(queries), 2)} if method.wants_sizes else {}
    return Episodes(
        method.as_query(method.encode(queries) | sizes) | sizes,
        by_episode(method.as_support(method.encode(supports.flatten(0, 1)), masks.flatten(0, 1))),
        others,
        tuple(seeds or range(len(queries))),
        torch.ones(len(queries), dtype=torch.long) if method.training else None,
    )


def random_batch(count, shots=1, side=SIDE):
    """Arguments for `episodes_of`, and the queries' masks."""
    queries, truth = scenes(count, 1, side)
    supports, masks = (each.unflatten(0, (count, shots)) for each in scenes(count * shots, 2, side))
    return (queries, supports, masks, scenes(2 * count, 3, side)[0].unflatten(0, (count, 2))), truth.long()


def write_tiles(root, per_class=7, suffix="png"):
    """Tiles of 72 × 80 in iSAID's layout. Each holds one class in its own colour; some hold a speck of the next."""
    for stream, split in enumerate(("train", "val")):
        for folder in ("images", "semantic_png"):
            (root / split / folder).mkdir(parents=True)
        for number in range(15 * per_class):
            random, label = np.random.RandomState([stream, number]), number % 15 + 1
            labels = np.zeros((72, 80), np.uint8)
            top, left = random.randint(0, 24, 2)
            labels[top : top + 46, left : left + 46 + number % 7] = label
            labels[-2:, -2:] = label % 15 + 1 if number // 15 % 3 == 2 else 0
            colours = np.random.RandomState(7).randint(0, 160, (16, 3))
            image = (colours[labels] + random.randint(0, 96, (72, 80, 3))).astype(np.uint8)
            labels[0, :5] = 255
            Image.fromarray(image).save(root / split / "images" / f"P{number:04}.{suffix}")
            Image.fromarray(labels).save(root / split / "semantic_png" / f"P{number:04}_instance_color_RGB.png")
    return root


def write_tiff(path, bands, **options):
    shape = dict(zip(("count", "height", "width"), bands.shape, strict=True))
    with rasterio.open(path, "w", driver="GTiff", dtype=bands.dtype, **shape, **PLACE | options) as dataset:
        dataset.write(bands)
    return path


@dataclass
class Bench:
    """Runs small jobs on generated tiles, through the Python interface or the command line."""

    data: Path
    out: Path

    def options(self, method, settings=None, **options):
        name = METHODS.add_file(Path(method))[0] if str(method).endswith(".py") else method
        settings = small(name) | {"train.steps": 2, "train.batch": 2} | (settings or {})
        defaults = {"data": self.data, "out": self.out, "folds": [0], "episodes": 12, "recipe": "quick"}
        return defaults | {"settings": {key: value for key, value in settings.items() if value is not ...}} | options

    def run(self, method, settings=None, protocol="isaid-1shot", **options):
        return run(str(method), protocol, **self.options(method, settings, **options))

    def job(self, method, settings=None, protocol="isaid-1shot", **options):
        return jobs_for([method], [protocol], Options.parse(self.options(method, settings, **options)))[0]

    def argv(self, method, *extra):
        """Later flags win, and settings in `extra` replace the small ones."""
        given = {str(word).partition("=")[0] for word in extra}
        settings = [f"{key}={value}" for key, value in self.options(method)["settings"].items() if key not in given]
        flags = {"--protocol": "isaid-1shot", "--folds": 0, "--episodes": 12, "--recipe": "quick"}
        words = [word for pair in flags.items() if pair[0] not in given for word in pair]
        words += ["--method", method, "--data", self.data, "--out", self.out, "--set", *settings, *extra]
        return [str(word) for word in words]

    def refusal(self, capsys, method, *extra):
        """The message of a command that must fail and leave no new score."""
        before = self.results()
        capsys.readouterr()
        assert main(self.argv(method, *extra)) == 1
        assert self.results() == before
        return re.split("(?m)^error: ", capsys.readouterr().err)[-1]  # a message may quote "CUDA error: "

    def results(self):
        return sorted(self.out.glob("results/*/*.json"))

    def checkpoints(self):
        return sorted(self.out.glob("checkpoints/*/*/*/weights.safetensors"))


def read_csv(path):
    return list(csv.DictReader(path.read_text("utf-8").splitlines()))


def python(*arguments, **environment):
    """Runs a fresh interpreter."""
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, timeout=300)
