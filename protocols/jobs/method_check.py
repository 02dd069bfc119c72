"""Holds one method to the rules of the contract, with random weights and generated episodes."""

import traceback
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from protocols.benchmark import Benchmark, Part, Rules
from protocols.benchmarks import synthetic_scenes
from protocols.data.images import write_image
from protocols.data.splits import Split
from protocols.episodes.fold import Fold
from protocols.episodes.protocol_data import ProtocolData, RecipeContext
from protocols.evaluation import contract
from protocols.jobs.build import build_model, load_pretrained
from protocols.jobs.config import MethodConfig, resolve_config
from protocols.jobs.job import ModelSpec
from protocols.pipeline.checks import checked_recipes
from registry import METHODS, UserError
from registry.opened_files import is_installed, is_ours
from registry.storage import cache_folder, digest

SHOTS = 2
BENCHMARK = "isaid"
"""The benchmark whose recipe is checked."""


class Finding(NamedTuple):
    """A rule, and how the method breaks it and can be mended; `fault` is empty if the rule holds."""

    rule: str
    fault: str


class _Scenes(Benchmark):
    """Six generated scenes for each of four classes, in each split."""

    title = name = "check"
    classes = {label: kind.name for label, kind in enumerate(synthetic_scenes.KINDS, 1)}  # noqa: RUF012
    folds = ((1, 2), (3, 4))
    rules = Rules(min_area=1, sampler="class")

    def split(self, data: Path, part: Part) -> Split:
        folder, files = data / digest(Path(synthetic_scenes.__file__).read_bytes()) / part, {}
        for number in (lap * len(self.classes) + index for lap in range(6) for index in range(4)):
            files[f"{part}{number}"] = pair = folder / f"{number}.png", folder / f"{number}_mask.png"
            if not all(map(Path.exists, pair)):
                for file, array in zip(pair, synthetic_scenes.scene(number, stream=int(part == "test")), strict=True):
                    write_image(file, array)
        return Split(self.name, folder, files, self.classes, self.colours)


def check_method(
    name: str, overrides: Mapping[str, Any], on_config: Callable[[MethodConfig], None]
) -> Iterator[Finding]:
    """Yields a finding for each rule. It stops early at a fault that the later rules would only repeat.

    Args:
        name: The method's registered name.
        overrides: From `--set`. Unless they say otherwise, weights are random and the input is 128 pixels wide.
        on_config: Called with the method's config before anything is run.
    """
    overrides = {"weights": "random", "size": synthetic_scenes.SIDE, "train.crop": None, **overrides}
    models: dict[int, ModelSpec] = {}

    def resolve() -> None:
        for shots in (1, SHOTS):
            recipes = checked_recipes(METHODS.get(name), BENCHMARK, shots)
            recipe = "quick" if "quick" in recipes else next(iter(recipes), "quick")
            models[shots] = ModelSpec(
                resolve_config(name, RecipeContext(BENCHMARK, shots), recipe, overrides), shots, 2
            )

    yield (finding := _finding("It imports, has valid recipes and settings, and loads no weights of its own", resolve))
    if not finding.fault:
        on_config(models[SHOTS].config)
        protocol = ProtocolData(_Scenes(), SHOTS, "dense", cache_folder() / "check", {}, {}, False)
        yield from _findings(models, Fold(protocol, 0, novel=(1, 2), base=(3, 4), held_out=(), tested=(1, 2)))


def _findings(models: Mapping[int, ModelSpec], fold: Fold) -> Iterator[Finding]:
    methods: dict[int, Any] = {}

    def runs(shots: int) -> None:
        methods[shots] = contract.wake(load_pretrained(build_model(models[shots])))
        contract.gives_finite_scores(methods[shots])

    for shots in models:
        yield (finding := _finding(f"Its steps give finite scores with K={shots}", partial(runs, shots)))
        if finding.fault:
            return
    method, model = methods[SHOTS], models[SHOTS]
    yield _finding("It runs in bf16", partial(contract.gives_finite_scores, methods[1], "bf16"))
    rule = "An episode's scores depend on no other episode"
    yield (independent := _finding(rule, partial(contract.scores_episodes_independently, method, fold)))
    yield _finding("Every support counts", partial(contract.uses_every_support, method))
    yield _finding("A target may be a speck or the whole image", partial(contract.takes_any_mask, methods[1]))

    def trains(index: int) -> None:
        config = model.config.stages[index]
        contract.trains(network := load_pretrained(build_model(model, config)), fold, config.stage)
        if config.episodic and not independent.fault:
            contract.is_held_by_its_state_dict(network, load_pretrained(build_model(model, config)))

    for index, stage in enumerate(model.config.stages):
        yield _finding(
            f"Stage '{stage.name}' trains, and a checkpoint holds all that it learns", partial(trains, index)
        )


def _finding(rule: str, check: Callable[[], None]) -> Finding:
    try:
        check()
    except UserError as error:
        return Finding(rule, str(error))
    except Exception as error:  # a plug-in can raise anything
        frames = traceback.extract_tb(error.__traceback__)
        files = [(frame, Path(frame.filename)) for frame in frames if not frame.filename.startswith("<")]
        last = [frames[-1], *(frame for frame, file in files if not (is_ours(file) or is_installed(file)))][-1]
        return Finding(rule, f"{last.filename}, line {last.lineno}, in {last.name}: {type(error).__name__}: {error}")
    return Finding(rule, "")
