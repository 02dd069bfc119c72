"""A benchmark that needs no data: generated scenes, written once to the cache folder."""

from collections.abc import Collection
from pathlib import Path
from typing import Literal

from filelock import FileLock

from protocols.benchmark import Benchmark, Part, Rules
from protocols.benchmarks import synthetic_scenes
from protocols.data.images import write_image
from protocols.data.splits import Index, Split
from protocols.runtime.console import progress
from registry import BENCHMARKS
from registry.storage import cache_folder, digest

SCENES = {"train": 450, "test": 300}


@BENCHMARKS.register("demo")
class Demo(Benchmark):
    """Generated aerial-looking scenes, 15 classes in three folds. Its scores say nothing about real imagery."""

    title = "Demo"
    classes = {label: kind.name for label, kind in enumerate(synthetic_scenes.KINDS, 1)}  # noqa: RUF012
    folds = ((1, 2, 3, 4, 5), (6, 7, 8, 9, 10), (11, 12, 13, 14, 15))
    rules = Rules(min_area=512, novel_images="remove")  # the same share of a tile as iSAID's 2,048
    episodes = 200
    size = synthetic_scenes.SIDE
    recipe = "quick"
    quick_share = 0.1

    def split(self, data: Path, part: Part) -> Split:
        folder = cache_folder() / "demo" / digest(Path(synthetic_scenes.__file__).read_bytes()) / part
        files = {
            (name := f"{part}{number:04}"): (folder / f"{name}.png", folder / f"{name}_mask.png")
            for number in range(SCENES[part])
        }
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):
            missing = [(number, pair) for number, pair in enumerate(files.values()) if not all(map(Path.exists, pair))]
            if missing:
                with progress(f"Generating the demo's {part} scenes", len(missing), "scene") as bar:
                    for number, pair in missing:
                        arrays = synthetic_scenes.scene(number, stream=int(part == "test"))
                        for file, array in zip(pair, arrays, strict=True):
                            write_image(file, array)
                        bar.update()
        return Split("demo", folder, files, self.classes, {(0, 0, 0): 0})

    def scenes(self, names: Collection[str]) -> dict[str, str]:
        return {name: name for name in names}

    def data_status(self, test: Index) -> Literal["generated"]:
        return "generated"
