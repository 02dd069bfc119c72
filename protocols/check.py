"""Checks a protocol's data or a method.

With --protocol, it reads every file, says how the masks are read, and counts each class and fold. With --method, it
holds the method to the contract, with random weights and generated episodes.
"""

import json
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from protocols.arguments import MANY, add_options, new_parser, run_command
from protocols.options import Options
from registry import IGNORE
from registry.errors import NoData, UserError
from registry.storage import slug, write_text
from reports.formats.terminal import aligned

if TYPE_CHECKING:
    from protocols.data.splits import Index, Split
    from protocols.episodes.fold import Fold
    from protocols.episodes.protocol import Protocol

OPTIONS = ("data", "folds", "settings")
FORMAT = 1


class Checked(NamedTuple):
    """What a check found.

    Attributes:
        report: The counts as text.
        error: What is wrong with the training data, if anything. That there is none is no error.
        refusal: Why `run` could not draw the test episodes, if it could not.
        counts: What `--json` writes.
    """

    report: str
    error: str
    refusal: str
    counts: dict[str, Any]


def check(protocol: str, *, overlays: str | Path | None = None, **options: Any) -> Checked:
    """Reads the data, and returns a report on it.

    Args:
        protocol: Its name, or a YAML file.
        overlays: A folder for a picture of each class's masks, boxes and scribbles.
        **options: `data`, `folds` and `settings`, as `run` takes them.

    Raises:
        UserError: If the test data cannot be read.
    """
    from protocols.experiment import check_known, protocol_for

    given = Options.among(OPTIONS, options)
    check_known(given.settings, [])
    chosen = protocol_for(protocol, given.data, given.settings)
    folds = [chosen.fold(number) for number in chosen.fold_numbers(given.folds)]
    lines, indexes = [chosen.benchmark.title, f"Test: {_size(chosen, 'test')}"], {"test": chosen.test}
    trainable, error, refusal = False, "", ""
    try:
        lines.append(f"Training: {_size(chosen, 'train')}")
        indexes |= {} if chosen.benchmark.source else {"train": chosen.train}
        trainable = all(fold.train_pools for fold in folds)
    except NoData as absence:
        lines.append(f"Training: none, so only checkpoints and methods that do not train can be scored. {absence}")
    except UserError as raised:
        error = str(raised)
    counts = _pixel_counts(indexes)
    lines += ["", *_value_lines(chosen.test.split, counts), ""]
    lines.append(f"Images count for a class with at least {chosen.rules.min_area:,} of its pixels.")
    for fold in folds:
        lines += ["", *_fold_lines(fold, trainable)]
        if overlays:
            _write_overlays(fold, Path(overlays))
        try:
            _ = fold.test_sampler, fold.target_free
        except UserError as raised:
            refusal = refusal or str(raised)
    counts["folds"] = {fold.number: _pool_sizes(fold) for fold in folds}
    return Checked("\n".join([*lines, "", _verdict(chosen)]), error, refusal, counts | {"error": error or refusal})


def _pixel_counts(indexes: Mapping[str, "Index"]) -> dict[str, Any]:
    """Returns the images of each split, and the pixels of each class summed over the splits."""
    pixels = Counter[int]()
    for index in indexes.values():
        for areas in index.areas.values():
            pixels.update(areas)
    others = [pair for index in indexes.values() for pair in index.others.values()]
    return {
        "fssbench_check": FORMAT,
        "pixels": {name: pixels[label] for label, name in indexes["test"].split.classes.items()},
        "background": sum(background for background, _ in others),
        "ignored": sum(ignored for _, ignored in others),
        "images": {part: len(index.areas) for part, index in indexes.items()},
    }


def _value_lines(split: "Split", counts: Mapping[str, Any]) -> list[str]:
    """Returns a table of each class's mask values and pixels, with the background and what is ignored."""
    rows = [(0, "(background)", counts["background"]), (IGNORE, "(ignored)", counts["ignored"])]
    rows[1:1] = [(label, name, counts["pixels"][name]) for label, name in split.classes.items()]
    cells = [[name, split.describe(label), f"{pixels:,}"] for label, name, pixels in rows]
    return aligned([["Class", "In the labels", "Pixels"]], cells)


def _pool_sizes(fold: "Fold") -> dict[str, int]:
    return {fold.protocol.benchmark.classes[label]: len(pool) for label, pool in fold.test_pools.pools.items()}


def _size(protocol: "Protocol", part: str) -> str:
    index = getattr(protocol, part)
    known = getattr((protocol.source if part == "train" else protocol.benchmark).known, part)
    expected = "" if not known else ", as published" if known == len(index.areas) else f"; the benchmark has {known:,}"
    return f"{len(index.areas):,} images in {index.split.folder}{expected}."


def _fold_lines(fold: "Fold", trainable: bool) -> Iterator[str]:
    protocol, test = fold.protocol, fold.test_pools
    training = f", and {len(fold.train_pools.queries):,} for training" if trainable else ""
    yield f"Fold {fold.number}: {len(test.queries):,} test queries{training}."
    known = protocol.benchmark.known.test_classes or {}
    roles = [
        ("test", protocol.benchmark, test),
        *([("training", protocol.source, fold.train_pools)] if trainable else []),
    ]
    rows = [
        [
            benchmark.classes[label],
            role,
            f"{len(pool):,}",
            f"{known[label]:,}" if role == "test" and known else "",
            "too few" * (label in sampler.scarce),
        ]
        for role, benchmark, sampler in roles
        for label, pool in sampler.pools.items()
    ]
    yield from aligned([["Class", "Used in", "Images", "Published" * bool(known), ""]], rows)


def _verdict(protocol: "Protocol") -> str:
    return {
        "official": "The test split has the benchmark's known counts.",
        "generated": "These are generated scenes.",
        "other": "The test split matches no known counts, so tables will not compare its scores with published ones.",
    }[protocol.benchmark.data_status(protocol.test)]


def _write_overlays(fold: "Fold", folder: Path) -> None:
    """For each class, a row for each of its first images: its dense mask, its box and its scribble."""
    import cv2
    import numpy as np

    from protocols.data.images import write_image
    from registry.labels import BLUE, overlay

    split = fold.protocol.test.split
    for label, pool in fold.test_pools.pools.items():
        rows = []
        for name in pool[:3]:
            pixels = split.image(name)
            views = [overlay(pixels, split.mask(name, label, kind), BLUE) for kind in ("dense", "bbox", "scribble")]
            size = 1200, max(1, min(1200, 400 * pixels.shape[0] // pixels.shape[1]))
            rows.append(cv2.resize(np.hstack(views), size, interpolation=cv2.INTER_AREA))
        if rows:
            name = slug(f"{fold.protocol.benchmark.name}-{label}-{split.classes[label]}")
            write_image(folder / f"{name}.png", np.vstack(rows))


def check_methods(methods: Sequence[str], settings: Mapping[str, Any]) -> None:
    """Prints whether each method keeps each rule of the contract, and how to mend it where it does not.

    Args:
        methods: Registered names, or Python files.
        settings: As `run` takes them.

    Raises:
        UserError: If a rule is broken.
    """
    from protocols.experiment import check_known, method_names

    names, broken = method_names(methods), []

    from protocols.jobs.method_check import check_method

    for name in names:
        print(f"{name}:")
        for rule, fault in check_method(name, settings, lambda config: check_known(settings, [config])):
            print(f"  BROKEN  {rule}.\n          {fault}" if fault else f"  ok      {rule}.", flush=True)
            if fault:
                broken.append(name)
    if broken:
        raise UserError(f"The contract is broken by {', '.join(dict.fromkeys(broken))}. Mend what is marked above.")


def _command(methods: Sequence[str] = (), **arguments: Any) -> None:
    if not methods:
        _check_data(**arguments)
    elif others := sorted(arguments.keys() - {"settings"}):
        raise UserError(f"--{others[0].removesuffix('_file')} is for checking data. Drop it, or give --protocol.")
    else:
        check_methods(methods, arguments.get("settings", {}))


def _check_data(json_file: Path | None = None, **arguments: Any) -> None:
    if json_file and json_file.is_file() and json_file.read_bytes()[:19] not in (b"", b'{\n "fssbench_check"'):
        raise UserError(f"{json_file} is not from an earlier check, and would be lost. Give another file as --json.")
    checked = check(**arguments)
    print(checked.report)
    if json_file:
        write_text(json_file, json.dumps(checked.counts, indent=1) + "\n")
    if checked.error or checked.refusal:
        raise UserError(checked.error or checked.refusal)


def main(argv: Sequence[str] | None = None, program: str = "python -m protocols.check") -> int:
    """The command line."""
    parser = new_parser(program, __doc__)
    subject = parser.add_mutually_exclusive_group(required=True)
    subject.add_argument("--protocol", metavar="NAME", help="such as isaid-1shot, or a YAML file")
    subject.add_argument("--method", dest="methods", **MANY, metavar="NAME", help="names, or .py files")
    parser.add_argument("--overlays", metavar="FOLDER", help="draw each class's masks, boxes and scribbles there")
    parser.add_argument("--json", dest="json_file", type=Path, metavar="FILE", help="also write the counts there")
    settings = "a rule (protocol.min_area=1), or a method's setting (size=224)"
    add_options(parser, OPTIONS, settings=settings, folds="the folds to show (default: all)")
    return run_command(parser, argv, _command)


if __name__ == "__main__":
    sys.exit(main())
