"""Resolves a method, a recipe and the user's settings into a `MethodConfig`.

That imports the method, and so torch. Configs are therefore cached on disk until a source file changes, which
lets a finished run repeat without torch.
"""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from protocols.checkpoints import CheckpointMeta
from protocols.episodes.protocol_data import RecipeContext
from registry import METHODS, UserError
from registry.errors import unknown
from registry.extras import MMSEG_PREFIX
from registry.fingerprint import (
    ROOT,
    check_imported,
    content_digest,
    fingerprint,
    fingerprint_with,
    is_built_in,
    our_sources,
    unchanged,
)
from registry.recipes import Recipe, Stage
from registry.records import Record
from registry.storage import DiskCache, digest, file_digest

Checkpoint = CheckpointMeta | Path


class StageConfig(Record):
    """A stage and the network that it trains.

    Attributes:
        name: The stage's name in the recipe.
        network: The method's registered name, or the class name of a part.
        episodic: Whether it trains the method on episodes, or else a part on multi-class labels.
        code: The digest of the network's code.
        settings: The network's settings.
        non_default: Those that differ from their default. `code` covers the rest, so adding one counts as an edit.
        stage: How it trains.
    """

    name: str
    network: str
    episodic: bool
    code: str
    settings: dict[str, Any]
    non_default: dict[str, Any]
    stage: Stage

    @property
    def shots(self) -> int | None:
        """K in its episodes, where the stage decides that and not the protocol."""
        return self.stage.shots if self.episodic else None


class MethodConfig(Record):
    """A method with every setting decided.

    Attributes:
        method: The registered name.
        title: The name in tables.
        code: Identifies its code, with the files that a plug-in loads.
        imported: Identifies the code alone, as Python imported it.
        settings: All of its settings, as it is scored. `test.<key>` changes one here and not in the stages.
        recipe: The recipe's name; empty for a method that does not train, and for a checkpoint.
        stages: The stages that take at least one step.
        changes: What the user changed, as the user would write it.
        valid_keys: Every key that `--set` takes for it.
        base_classes: How many base classes an imported checkpoint was built for.
        adapts: Whether a plug-in was seen to adapt to a test episode.
    """

    method: str
    title: str
    code: str
    imported: str
    settings: dict[str, Any]
    recipe: str = ""
    stages: tuple[StageConfig, ...] = ()
    changes: dict[str, Any]
    valid_keys: tuple[str, ...]
    base_classes: int | None = None
    adapts: bool = False


def resolve_config(
    method: str, context: RecipeContext, recipe: str, overrides: Mapping[str, Any], checkpoint: Checkpoint | None = None
) -> MethodConfig:
    """Returns the method's config. Overrides that the method does not know are left for the caller to report.

    Args:
        method: Its registered name.
        context: The benchmark, shots and size, which decide the recipes that apply.
        recipe: The name of one of those recipes.
        overrides: From `--set`.
        checkpoint: The header of our checkpoint, or the path of the authors'. Its settings replace the recipe's.
    """
    entry = METHODS.entry(method)
    source = file_digest(checkpoint) if isinstance(checkpoint, Path) else checkpoint and checkpoint.to_dict()
    request = [method, entry.module, str(entry.file), recipe, {key: repr(value) for key, value in overrides.items()}]
    cache = DiskCache("plans", [str(ROOT), str(Path.cwd()), request, source, context])
    if (hit := cache.get()) and unchanged(hit["sources"]) and hit["neighbours"] == _neighbours(hit["sources"]):
        return MethodConfig.model_validate(hit["plan"])

    import timm  # noqa: F401  before a plug-in does, whose import is watched and so takes far longer

    check_imported(METHODS.get(method))
    config, sources = _resolve(method, context, recipe, overrides, checkpoint)
    # An installed plug-in can move to other files, and a config can be edited, without changing these.
    if sources and entry.file is not None and MMSEG_PREFIX not in config.settings["backbone"]:
        sources[__file__] = content_digest(Path(__file__))
        cache.put({"sources": sources, "neighbours": _neighbours(sources), "plan": config.to_dict()})
    return config


def _neighbours(files: Iterable[str]) -> str:
    """Returns the digest of the names beside those files, as a plug-in may load a file only once it is there."""
    folders = sorted({Path(file).parent for file in files})
    return digest([sorted(file.name for file in folder.glob("*.*")) for folder in folders])


def with_weights_digest(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings with the path of a file of encoder weights replaced by the digest of its content."""
    weights = settings.get("weights", "pretrained")
    if weights in ("pretrained", "random"):
        return dict(settings)
    if not Path(weights).is_file():
        raise UserError(
            f"Cannot use weights={weights}: there is no such file. Give pretrained, random or a file's path."
        )
    return {**settings, "weights": file_digest(Path(weights))}


def _resolve(
    name: str, context: RecipeContext, recipe_name: str, overrides: Mapping[str, Any], checkpoint: Checkpoint | None
) -> tuple[MethodConfig, dict[str, str]]:
    """Returns the config, and the digests of the files that it depends on; none if those could not all be found."""
    from protocols.evaluation.plugin_checks import check_any_shots, probe
    from protocols.jobs.imported_checkpoint import import_checkpoint
    from protocols.pipeline.checks import checked_recipes
    from registry.method import Method
    from registry.network import Task

    method = METHODS.get(name)
    if not issubclass(method, Method):
        raise UserError(f"'{name}' is not a method: derive {method.__name__} from registry.method.Method.")
    recipes, imported = checked_recipes(method, context.benchmark, context.shots), None
    if isinstance(checkpoint, CheckpointMeta):
        recipe = Recipe(checkpoint.settings)
    elif checkpoint:
        imported = import_checkpoint(method, checkpoint, context.shots)
        recipe = Recipe({**recipes.get("paper", Recipe()).settings, **imported.settings})
    elif recipe_name in (choices := recipes or ("paper", "quick")):
        recipe = recipes.get(recipe_name, Recipe())
    else:
        raise unknown("recipe", recipe_name, choices)

    fields = method.Settings.model_fields
    default = method.Settings.parse({"size": context.size, **recipe.settings})
    settings = method.Settings.parse({**dict(default), **_with_prefix("", fields, overrides)})
    scored = method.Settings.parse(
        {**dict(settings), **_with_prefix("test.", fields, overrides)}, spell="test.{}".format
    )
    test_changes = {f"test.{key}": value for key, value in scored.changes_from(settings).items()}
    if fixed := [key for key in ("backbone", "weights") if f"test.{key}" in test_changes]:
        raise UserError(f"{fixed[0]} cannot differ between training and test. Drop 'test.' before it.")
    if imported and imported.weights_file and settings.weights == "pretrained":
        raise UserError(
            f"{checkpoint} omits its frozen encoder, and timm lacks the authors' weights for it. Pass "
            f"--set weights=FILE with {imported.weights_file}."
        )
    share = context.quick_share if recipe_name == "quick" else 1
    stages, changes = _stages(recipe, share, overrides)
    prefixes = ["train.", *(f"train.{stage}." for stage in stages)]
    train_keys = [prefix + key for prefix in prefixes for key in Stage.model_fields]
    base_classes = imported.base_classes if imported else None
    task = Task(context.shots, base_classes or 1)
    variants = [] if is_built_in(method) else [settings] if scored == settings else [settings, scored]
    probes = [probe(method, variant, task, from_checkpoint=checkpoint is not None) for variant in variants]
    code = fingerprint_with(method, {file for found in probes for file in found.files})
    config = MethodConfig(
        method=name,
        title=vars(method).get("title") or name,
        code=code.code,
        imported=fingerprint(method).code,
        settings=scored.to_dict(),
        recipe=recipe_name if stages else "",
        stages=tuple(
            _stage_config(name, settings.to_dict(), key, stage, code.code)
            for key, stage in stages.items()
            if not stage.skipped
        ),
        changes=settings.changes_from(default) | changes | test_changes,
        valid_keys=(*fields, *(f"test.{key}" for key in fields), *train_keys),
        base_classes=base_classes,
        adapts=any(found.adapts for found in probes),
    )
    check_any_shots(method, settings, context.shots, {stage.shots for stage in config.stages if stage.shots})
    return config, code.sources | our_sources() if all(found.ran for found in probes) else {}


def _with_prefix(prefix: str, fields: Iterable[str], overrides: Mapping[str, Any]) -> dict[str, Any]:
    return {key: overrides[prefix + key] for key in fields if prefix + key in overrides}


def _stages(recipe: Recipe, share: float, overrides: Mapping[str, Any]) -> tuple[dict[str, Stage], dict[str, Any]]:
    """Returns the stages after `train.<field>` (for all) and `train.<stage>.<field>` (for one), and what changed."""
    stages, changes = {}, {}
    for name, stage in recipe.stages.items():
        default = stage.changed({"steps": math.ceil(stage.steps * share)}) if stage.steps else stage
        shared = default.changed(_with_prefix("train.", Stage.model_fields, overrides))
        stages[name] = shared.changed(_with_prefix(f"train.{name}.", Stage.model_fields, overrides))
        for prefix, after, before in (("train.", shared, default), (f"train.{name}.", stages[name], shared)):
            for key, value in after.changes_from(before).items():
                if value is not None or key not in ("steps", "epochs"):  # one unit of length clears the other
                    changes[prefix + key] = value
    return stages, changes


def _stage_config(name: str, settings: dict[str, Any], stage_name: str, stage: Stage, code: str) -> StageConfig:
    method = METHODS.get(name)
    if part := method.parts.get(stage_name):  # only the part's own settings identify it, so that methods can share it
        settings = _with_prefix("", part.Settings.model_fields, settings) | {"size": stage.crop or settings["size"]}
    return StageConfig(
        name=stage_name,
        network=part.__name__ if part else name,
        episodic=part is None,
        code=fingerprint(part).code if part else code,
        settings=settings,
        non_default=(part or method).Settings.parse(settings).non_defaults(),
        stage=stage,
    )
