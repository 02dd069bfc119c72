"""Segments your own images and scenes, from one or a few labelled ones."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from protocols.arguments import MANY, add_options, as_list, new_parser, run_command
from protocols.inference import outputs
from protocols.inference.predictor import OPTIONS, Predictor
from protocols.inference.supports import Source, Support
from protocols.runtime.console import progress
from registry import UserError
from registry.extras import require

__all__ = ["Predictor", "Support", "predict"]


def predict(
    supports: Sequence[Support | tuple[Source, Source]],
    queries: str | Path | Sequence[str | Path],
    out: str | Path = "predictions",
    method: str = "dino",
    *,
    unlabelled: str | Path | Sequence[str | Path] = (),
    scores: bool = False,
    polygons: bool = False,
    **options: Any,
) -> list[Path]:
    """Writes each query's mask, or class map and legend, and its overlay into `out`, and returns the masks' files.

    Args:
        supports: Each a `Support`, or an image and its mask.
        queries: Image files, or folders of them.
        out: The folder. Only files that an earlier call wrote are replaced.
        method: A registered name, or a Python file.
        unlabelled: Files or folders, for a method that takes unlabelled images.
        scores: Whether to write each class's scores too, as the bands of a TIFF.
        polygons: Whether to write the regions too, as GeoJSON. Queries must then be georeferenced.
        **options: The keyword arguments of `Predictor`.

    Raises:
        UserError: If a query cannot be read, once the others are done.
    """
    labelled = [support if isinstance(support, Support) else Support(*support) for support in supports]
    unlabelled_files, folder = outputs.image_paths(as_list(unlabelled)), Path(out).expanduser()
    sources = [source for support in labelled for source in (support.image, support.mask, support.scribble)]
    inputs = [*unlabelled_files, *(Path(source).expanduser() for source in sources if isinstance(source, str | Path))]
    extras = [name for name, wanted in {"scores": scores, "polygons": polygons}.items() if wanted]
    if extras:
        require("rasterio", "geo")
    query_files = outputs.image_paths(as_list(queries))
    output_files = outputs.planned(query_files, inputs, folder, extras)
    predictor, written, errors = Predictor(labelled, method, unlabelled=unlabelled_files, **options), [], []
    if predictor.classes[1:]:
        output_files = outputs.planned(query_files, inputs, folder, [*extras, "legends"])
    with progress("Predicting" if len(output_files) > 1 else "", len(output_files), "image") as bar:
        for query, files in output_files.items():
            try:
                with predictor.tiling.open(query) as raster:
                    written.append(outputs.write(files, raster, predictor.score_strips(raster), predictor.classes))
            except UserError as error:
                errors.append(str(error))
            bar.update()
    if errors:
        done = f"\nThe other {len(written)} masks are in {folder}." if written else ""
        raise UserError("\n".join(dict.fromkeys(errors)) + done)
    return written


def _command(label: Sequence[str] = (), class_name: Sequence[str] = (), **arguments: Any) -> None:
    supports = [Support(image, mask) for image, mask in arguments.pop("support", ())]
    supports += [Support(image, scribble=strokes) for image, strokes in arguments.pop("scribble", ())]
    boxes = defaultdict(list)
    for image, *box in arguments.pop("box", ()):
        try:
            boxes[image].append([float(number) for number in box])
        except ValueError:
            raise UserError(f"--box {image} {' '.join(box)} needs four numbers after the image. Correct it.") from None
    supports += [Support(image, boxes=image_boxes) for image, image_boxes in boxes.items()]
    written = predict(supports, labels=label, class_names=class_name, **arguments)
    print(f"{len(written):,} {'masks' if written[1:] else 'mask'} in {written[0].parent}, with overlays in overlays/.")


def main(argv: Sequence[str] | None = None, program: str = "python -m protocols.predict") -> int:
    """Runs the command with these arguments, and returns its exit status."""
    parser = new_parser(program, __doc__)
    add, again = parser.add_argument, "; give it again for more"
    add(
        "--support",
        nargs=2,
        action="append",
        metavar=("IMAGE", "MASK"),
        help=f"an image and its labels{again}",
    )
    add("--box", nargs=5, action="append", metavar=("IMAGE", "LEFT", "TOP", "RIGHT", "BOTTOM"), help=f"a box{again}")
    add("--scribble", nargs=2, action="append", metavar=("IMAGE", "STROKES"), help=f"strokes on the target{again}")
    add("--query", dest="queries", required=True, **MANY, metavar="PATH", help="images to segment, or folders of them")
    add("--out", metavar="FOLDER", help="where the masks and overlays go (default: predictions)")
    add("--method", metavar="NAME", help="a registered method, or a .py file (default: dino)")
    add("--unlabelled", **MANY, metavar="PATH", help="more images with the target, for AgMTR")
    add(
        "--label",
        action="append",
        metavar="VALUE",
        help="a class's value in the masks (3 or 0,0,127) or its name among shapes; several joined by +, or any; "
        "give it again for more classes (default: every class)",
    )
    add("--class-key", metavar="NAME", help="the attribute with the class in VIA, GeoJSON and shapefiles, or none")
    add("--class-name", action="append", metavar="TEXT", help="what a class is called; once for each, in order")
    add("--scores", action="store_true", help="also write each class's scores, as a TIFF in scores/")
    add("--polygons", action="store_true", help="also write a georeferenced query's regions, as GeoJSON in polygons/")
    add("--lines", metavar="WIDTH", help="of the lines among shapes, in pixels, or fill if they are outlines")
    add("--tile", metavar="SIDE", help="tile side in pixels, or 0 for whole images (default: by the objects' size)")
    add("--overlap", metavar="SHARE", help="of neighbouring tiles (default: 0.25)")
    add("--crops", metavar="N", help="the most tiles to take from a large support (default: 5, or 1 with a checkpoint)")
    add("--bands", nargs="+", metavar="N", help="the bands to show as red, green and blue, from 1, or one as grey")
    add("--range", nargs=2, metavar=("BLACK", "WHITE"), help="(default: for over 8 bits, percentiles 2 and 98)")
    add("--runs", metavar="FOLDER", help="the output folder of the run that --checkpoint names (default: runs)")
    add("--fold", type=int, metavar="N", help="which fold's checkpoint, of a run or of a path with {fold}")
    helps = {"checkpoint": "a run's name, or a file", "settings": "a method's setting", "precision": "(default: fp32)"}
    add_options(parser, OPTIONS, **helps, batch_size="tiles in a batch (default: up to 8, or what fits a GPU)")
    return run_command(parser, argv, _command)


if __name__ == "__main__":
    sys.exit(main())
