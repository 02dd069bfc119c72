"""Keeps a checkpoint from being scored on the classes and the images that it was trained on."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from protocols.benchmarks.class_names import name_forms, same_classes
from protocols.checkpoints import CheckpointMeta
from protocols.episodes.fold import Fold
from protocols.options import Options
from protocols.runtime.console import log
from registry import UserError
from registry.episodes import EpisodeList
from registry.errors import NoData


def unseen_part(fold: Fold, path: Path, header: CheckpointMeta | None, options: Options) -> Fold:
    """Returns the fold to score a checkpoint on: all of it, or under `protocol.seen=skip` what training did not see."""
    if header is None:
        if len(fold.protocol.fold_numbers(options.folds)) > 1 and "{fold}" not in str(options.checkpoint):
            raise UserError(
                f"{path} does not record the fold that it was trained for. Name that fold with --folds, or put "
                "{fold} in the path."
            )
        return fold
    if (rule := fold.protocol.rules.seen) == "allow":
        return fold
    classes, images = _seen_classes(header, fold), _seen_images(path, header, fold)
    names = ", ".join(fold.protocol.benchmark.classes[label] for label in classes)
    rest = replace(fold, skipped_classes=frozenset(classes), skipped_images=frozenset(images))
    if classes and (rule == "stop" or len(classes) == len(fold.tested)):
        skip = ", or leave those classes out with --set protocol.seen=skip" if len(classes) < len(fold.tested) else ""
        raise UserError(
            f"{path} was trained on classes that {fold} tests: {names}. Score it on its own fold with --folds, or put "
            f"{{fold}} in the path{skip}."
        )
    if images and rule == "stop":
        raise UserError(
            f"{path} was trained on {len(images):,} of the images that {fold} tests, such as "
            f"{fold.protocol.test.split.files[images[0]][0]}. Use the split that it was trained with, or leave those "
            "images out with --set protocol.seen=skip."
        )
    if classes or images:
        log(f"Left out of {fold}, as {path} was trained on them: {len(images):,} images, and {names or 'no class'}.")
    return rest if classes or images else fold


def untrained_part(fold: Fold, lists: Sequence[EpisodeList]) -> Fold:
    """Returns the fold to score a training on. `-absent` shares the usual training, which may see its other queries."""
    protocol = fold.protocol
    if not protocol.absent or protocol.rules.seen == "allow":
        return fold
    trained = {protocol.train.pixels[name] for name in fold.training_images}
    seen = frozenset(name for name in fold.test_images if protocol.test.pixels[name] in trained)
    if seen and protocol.rules.seen == "skip":
        log(f"Left out of {fold}, as copies of training images: {len(seen):,} target-free images.")
        return replace(fold, skipped_images=seen)
    if drawn := seen.intersection(episode.query for episodes in lists for episode in episodes.episodes):
        raise UserError(
            f"Training would see {len(drawn):,} of the target-free queries of {fold}, such as a copy of "
            f"{protocol.test.split.files[min(drawn)][0]}. Remove the copies, or leave those queries out with "
            "--set protocol.seen=skip."
        )
    return fold


def _seen_classes(header: CheckpointMeta, fold: Fold) -> list[int]:
    """Returns the tested classes that the training saw, in any data set and under any spelling."""
    protocol, split = fold.protocol, fold.protocol.test.split
    if protocol.benchmark.data_status(protocol.test) == "generated":  # a drawn bridge is not the class of real ones
        return [label for label in fold.tested if (split.dataset, split.classes[label]) in header.classes]
    trained, own = header.classes, set(split.classes.values())
    declared = _seen_counterparts(header, fold)
    if protocol.benchmark.counterparts:
        if {name for _, name in trained} <= {*protocol.source.classes.values()}:
            return declared
    elif protocol.benchmark.source:  # as published, only the source's own novel classes must be unseen in the source
        source = protocol.source
        novel = {source.classes[label] for label in fold.novel}
        trained = tuple(
            (data, name) for data, name in trained if data != (source.recipes_of or source.name) or name in novel
        )
    # Within this data set, two names are two classes, however alike they are.
    exact = {name for _, name in trained if name in own}
    spellings = {form for _, name in trained if name not in exact for form in name_forms(name)}
    return [
        label
        for label in fold.tested
        if label in declared or split.classes[label] in exact or name_forms(split.classes[label]) & spellings
    ]


def _seen_counterparts(header: CheckpointMeta, fold: Fold) -> list[int]:
    """Returns the tested classes of a YAML target whose counterparts in its source the training saw."""
    counterparts, names = fold.protocol.benchmark.counterparts, fold.protocol.source.classes
    seen = {label for _, name in header.classes for label in same_classes(name, names)} if counterparts else set()
    return [label for label in fold.tested if seen.intersection(counterparts.get(label, ()))]


def _seen_images(path: Path, header: CheckpointMeta, fold: Fold) -> list[str]:
    """Returns the images of the test episodes that the training saw."""
    protocol, queries = fold.protocol, fold.test_images
    if header.seen_images is not None:
        seen = set(header.seen_images)
        return [name for name in queries if protocol.test.pixels[name] in seen]
    # Format 1 has only the training split's digest. On the user's data set that it came from, that must still be it.
    split = protocol.test.split
    same_data = protocol.benchmark.definition and any(
        data == split.dataset and name in split.classes.values() for data, name in header.classes
    )
    try:
        moved = same_data and header.data_hash != protocol.train.hash
    except NoData:
        moved = False
    if moved or (header.data_hash == protocol.test.hash and not protocol.validate):
        raise UserError(
            f"{path} was trained on another split than that of {protocol.name}, and is too old to list its images, so "
            "it may have seen the test images. Train it again, or if it cannot have, add --set protocol.seen=allow."
        )
    return []
