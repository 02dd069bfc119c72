"""Tells from their names which images are tiles of one scene, and splits a data set without parting them."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

from protocols.benchmark import Rules
from protocols.data.layout import without_extension
from protocols.data.splits import Index
from protocols.runtime.seeding import draw_seed
from registry import UserError

WINDOW = re.compile(r"(.+)_(\d+)_(\d+)_(\d+)_(\d+)")
"""`prepare` and mmsegmentation end a tile's name with its window: top, bottom, left, right, or both corners."""
DERIVED = re.compile(r"(.+?)__[\d.]+__\d+___\d+|(.+)\.rf\.[0-9a-zA-Z]+")
"""The DOTA devkit's `scene__scale__left___top`, and Roboflow's augmented copies of one photo."""
GRID = re.compile(r"(\d+)_[0-5][0-5]")
"""DeepGlobe's tiles from `prepare`. Other names may look like this too, so it counts only if they all do."""


def scenes_of(names: Collection[str], pattern: str | None = None) -> dict[str, str]:
    """Returns the scene of each image whose name shows one.

    Args:
        names: The images, by their path in their folder.
        pattern: A YAML file's `scene`: `folder`, `none`, or a regular expression whose first group names the scene.
    """
    stems = {name: without_extension(name) for name in names}
    if pattern == "none":
        return {}
    if pattern:
        return {name: _declared_scene(stem, pattern) for name, stem in stems.items()}
    gridded = all(GRID.fullmatch(stem.rpartition("/")[2]) for stem in stems.values())
    scenes = {}
    for name, stem in stems.items():
        folder, _, file = stem.rpartition("/")
        if match := (GRID if gridded else DERIVED).fullmatch(file) or _window(file):
            scene = match[1] or match[2]
            scenes[name] = scene if re.search(r"\d", scene) else f"{folder}/{scene}"  # "tile" tells no scenes apart
    return scenes


def held_out(index: Index, scenes: Mapping[str, str], share: float, seed: int) -> set[str]:
    """Returns the images of a seeded share of the scenes. Each goes by its rarest class, so both sides get each."""
    large = Rules().min_area  # not the rule in force, which must not move images between the splits
    usable = {name: [c for c in areas if areas[c] >= large] or [*areas] for name, areas in index.areas.items()}
    counts = Counter(label for labels in usable.values() for label in labels)
    members, strata = defaultdict(list), defaultdict(list)
    for name, key in index.groups(scenes).items():
        members[key].append(name)
    for key, names in members.items():
        labels = (label for name in (names if scenes else names[-1:]) for label in usable[name])
        rarest = min(labels, key=lambda label: (counts[label], label), default=0)
        strata[rarest].append((draw_seed("split", seed, names[-1]), key))
    groups = [group for group in strata.values() if len(group) > 1 or not scenes]
    groups.append([group[0] for group in strata.values() if group not in groups])  # or each lone scene would be tested
    chosen = (key for group in groups for _, key in sorted(group)[: int(share * len(group) + 0.5)])
    return {name for key in chosen for name in members[key]}


def _window(file: str) -> re.Match[str] | None:
    """Matches a name that ends in a window of at least 32 pixels a side, which a date or a time does not."""
    match = WINDOW.fullmatch(file)
    a, b, c, d = map(int, match.groups()[1:]) if match else (0, 0, 0, 0)
    return match if min(b - a, d - c) >= 32 or min(c - a, d - b) >= 32 else None


def _declared_scene(stem: str, pattern: str) -> str:
    try:
        match = re.search("(.*)/" if pattern == "folder" else pattern, stem)
    except re.error as error:
        raise UserError(
            f"'scene' is no regular expression ({error}). Give one such as '^([^_]+)_', or folder."
        ) from None
    if match is None:
        raise UserError(f"'scene: {pattern}' finds no scene in the name {stem}. Correct it, or rename the image.")
    return match[1 if match.lastindex else 0]
