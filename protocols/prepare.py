"""Makes a data set ready from its publisher's files, which it never changes."""

import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from protocols.arguments import add_options, new_parser, run_command
from protocols.options import Options
from registry import BENCHMARKS, UserError
from registry.errors import unknown


def _preparable() -> dict[str, str]:
    """Returns the name of each data set that can be prepared, with the benchmark that tests on it."""
    return {
        vars(cls)["prepared_as"]: name
        for name in BENCHMARKS.entries
        if "prepared_as" in vars(cls := BENCHMARKS.get(name))
    }


def prepare(
    dataset: str,
    source: str | Path | None = None,
    to: str | Path | None = None,
    *,
    download: bool = False,
    mirror: str | None = None,
    skip_unpaired: bool = False,
    workers: int | None = None,
) -> Path:
    """Cuts, copies or unpacks a data set. A second call does only what is missing or has changed.

    Args:
        dataset: Its name, or its benchmark's.
        source: The publisher's folders or archives.
        to: A new folder, or one that an earlier call filled; by default the data set's name in the data folder.
        download: Whether to fetch the publisher's archives, in place of a `source`.
        mirror: The address of a folder that has those archives under the same names.
        skip_unpaired: Whether a scene that lacks its image or its mask is left out, rather than an error.
        workers: Threads. Each holds one scene in memory.

    Returns:
        The folder, for `data`.
    """
    from protocols.data import downloads, preparation
    from protocols.runtime.console import log

    names = _preparable()
    if dataset not in (*names, *names.values()):
        raise unknown("data set", dataset, names)
    benchmark = BENCHMARKS.get(names.get(dataset, dataset))()
    dataset = benchmark.prepared_as
    if bool(source) == (download := download or bool(mirror)):
        raise UserError("Give either --from, with the folder of the publisher's files, or --download.")
    if download and not benchmark.downloads:
        raise UserError(f"{dataset} has no stable public address. Download it yourself, and pass its folder as --from.")
    folder = Path(to or Options().data / dataset).expanduser().absolute()
    download_dir, tasks = folder / ".downloads", []
    if source:
        raw = Path(source).expanduser()
        if not raw.is_dir():
            raise UserError(f"--from {raw} is not a folder. Give the one that holds the publisher's files.")
        if folder.resolve().is_relative_to(raw.resolve()):
            raise UserError(f"--to {folder} lies in --from {raw}, which is never changed. Give a folder outside it.")
        tasks = benchmark.prepare_tasks(raw, skip=skip_unpaired)
    with preparation.claim_folder(folder, dataset):
        if download and not preparation.tasks_done(folder, [url.rpartition("/")[2] for url in benchmark.downloads]):
            tasks = benchmark.prepare_tasks(downloads.download(benchmark.downloads, download_dir, mirror), skip=False)
        threads = max(1, Options().workers if workers is None else workers)
        written = preparation.run_tasks(folder, tasks, f"Preparing {dataset}", threads)
    if download:
        shutil.rmtree(download_dir, ignore_errors=True)
    log(f"{folder} is ready." if written else f"{folder} was already up to date.")
    return folder


def _command(**arguments: Any) -> None:
    from protocols.check import check

    folder = prepare(**arguments)
    benchmark = _preparable().get(arguments["dataset"], arguments["dataset"])
    skip = {"protocol.unpaired": "skip"} if arguments.get("skip_unpaired") else {}
    checked = check(f"{benchmark}-1shot", data=folder, settings=skip)
    print(checked.report)
    if checked.error:  # a sample of a data set is prepared well even if it is too small to be scored
        raise UserError(checked.error)


def main(argv: Sequence[str] | None = None, program: str = "python -m protocols.prepare") -> int:
    """Runs the command with these arguments, and returns its exit status."""
    parser = new_parser(program, __doc__)
    parser.add_argument("dataset", help=", ".join(_preparable()))
    parser.add_argument("--from", dest="source", metavar="RAW", help="the publisher's folders or archives")
    parser.add_argument(
        "--to", metavar="FOLDER", help="where it goes (default: the data set's name in the data folder)"
    )
    parser.add_argument("--download", action="store_true", help="fetch the publisher's archives (pascal and coco)")
    parser.add_argument("--mirror", metavar="URL", help="fetch them from this folder instead")
    parser.add_argument("--skip-unpaired", action="store_true", help="leave out scenes that lack an image or a mask")
    add_options(parser, ["workers"], workers="threads, each with one scene in memory (default: the cores, up to 8)")
    return run_command(parser, argv, _command)


if __name__ == "__main__":
    sys.exit(main())
