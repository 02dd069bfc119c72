"""Reads every file of a protocol's data, and counts the images of each class and fold."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from protocols.arguments import add_options, new_parser, perform
from protocols.options import Options
from registry.errors import NoData, UserError
from reports.formats.terminal import aligned

if TYPE_CHECKING:
    from protocols.folds import Fold
    from protocols.protocol import Protocol

OPTIONS = ("data", "folds", "settings")


class Checked(NamedTuple):
    """The counts as text, and what is wrong with the training data, if anything. That it is absent is no fault."""

    report: str
    fault: str

    def show(self) -> None:
        """Prints the report, and raises the fault."""
        print(self.report)
        if self.fault:
            raise UserError(self.fault)


def check(protocol: str, *, overlays: str | Path | None = None, **options: Any) -> Checked:
    """A report on the data.

    Args:
        protocol: Its name, or a YAML file.
        overlays: A folder for a picture of each class's masks, boxes and scribbles.
        **options: `data`, `folds` and `settings`, as `run` takes them.

    Raises:
        UserError: For a fault in the test data.
    """
    from protocols.experiment import protocol_for

    given = Options.among(OPTIONS, options)
    chosen = protocol_for(protocol, given.data, given.settings)
    folds = [chosen.fold(number) for number in chosen.fold_numbers(given.folds)]
    lines = [chosen.benchmark.title, f"Test: {_size(chosen, 'test')}"]
    trainable, fault = False, ""
    try:
        lines.append(f"Training: {_size(chosen, 'train')}")
        trainable = all(fold.train_pools for fold in folds)
    except NoData as error:
        lines.append(f"Training: none, so only checkpoints and methods that do not train can be scored. {error}")
    except UserError as error:
        fault = str(error)
    lines.append(f"Images count for a class with at least {chosen.rules.min_area:,} of its pixels.")
    for fold in folds:
        lines += ["", *_fold_lines(fold, trainable)]
        if overlays:
            _write_overlays(fold, Path(overlays))
    return Checked("\n".join([*lines, "", _verdict(chosen)]), fault)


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
    }[protocol.benchmark.standing(protocol.test)]


def _write_overlays(fold: "Fold", folder: Path) -> None:
    """For each class, a row for each of its first images: its dense mask, its box and its scribble."""
    import cv2
    import numpy as np

    from protocols.images import write_image
    from registry.labels import BLUE, overlay
    from registry.storage import slug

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


def main(argv: Sequence[str] | None = None, program: str = "python -m protocols.check") -> int:
    """The command line."""
    parser = new_parser(program, __doc__)
    parser.add_argument("--protocol", required=True, metavar="NAME", help="such as isaid-1shot, or a YAML file")
    parser.add_argument("--overlays", metavar="FOLDER", help="draw each class's masks, boxes and scribbles there")
    add_options(parser, OPTIONS, settings="a rule (protocol.min_area=1)", folds="the folds to show (default: all)")
    return perform(parser, argv, lambda **given: check(**given).show())


if __name__ == "__main__":
    sys.exit(main())
