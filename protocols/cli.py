"""The `fssbench` console script, which passes each verb on to its module."""

import argparse
import importlib
from collections.abc import Sequence

VERBS = {
    "run": ("protocols.run", "train what is missing, evaluate, and write tables"),
    "init": ("protocols.commands.init", "write a YAML protocol for a folder of labelled images"),
    "prepare": ("protocols.prepare", "make a data set ready from its publisher's files"),
    "check": ("protocols.check", "check a protocol's data, or a method against the contract"),
    "profile": ("protocols.profile", "measure parameters, FLOPs, latency and memory"),
    "predict": ("protocols.predict", "segment your own images from a few labelled ones"),
    "export": ("protocols.export", "write a protocol's episodes for other code"),
    "score": ("protocols.score", "score the masks that other code made"),
    "tables": ("reports.tables", "write the tables of a results folder again"),
    "compare": ("reports.compare", "test whether one method is really better than another"),
    "report": ("reports.report", "write the figures and an HTML report"),
    "pictures": ("protocols.commands.pictures", "draw chosen episodes, such as where A beats B by most"),
    "ls": ("protocols.commands.ls", "list a folder's trainings and results by name"),
    "rename": ("protocols.commands.rename", "give a run another name"),
    "share": ("protocols.commands.share", "write checkpoints without their frozen pretrained weights"),
    "merge": ("protocols.commands.merge", "join output folders"),
    "reproduce": ("protocols.commands.reproduce", "print the command that gives a row again"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command that the first argument names, and returns its exit status."""
    parser = argparse.ArgumentParser("fssbench", description="Few-shot segmentation methods on shared episodes.")
    verbs = parser.add_subparsers(dest="verb", required=True)
    for verb, (_, purpose) in VERBS.items():
        verbs.add_parser(verb, help=purpose, add_help=False)
    chosen, rest = parser.parse_known_args(argv)
    return importlib.import_module(VERBS[chosen.verb][0]).main(rest, f"fssbench {chosen.verb}")
