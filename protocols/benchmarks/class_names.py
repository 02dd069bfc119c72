"""Recognises one class under the names that different data sets give it."""

import re
import unicodedata
from collections.abc import Mapping

SYNONYMS = {
    "airplane": "plane", "aeroplane": "plane", "aircraft": "plane", "harbour": "harbor", "motorbike": "motorcycle",
    "sofa": "couch", "tvmonitor": "tv", "storetank": "storagetank", "soccerfield": "soccerballfield",
    "baseballfield": "baseballdiamond", "smallvehicle": "vehicle", "largevehicle": "vehicle", "people": "person",
}  # fmt: skip
"""The names that public data sets give to one class."""


def name_forms(name: str) -> set[str]:
    """Returns what a class's name may be without its case, its separators, a plural ending or a synonym."""
    plain = re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold()) or name
    forms = (plain, plain.removesuffix("s"), plain.removesuffix("es"), re.sub("ies$", "y", plain))
    return {SYNONYMS.get(form, form) for form in forms if form}


def same_classes(name: str, classes: Mapping[int, str]) -> tuple[int, ...]:
    """Returns the id of the class with exactly that name, or else the ids of all that it may be a form of."""
    exact, forms = [label for label, other in classes.items() if other == name], name_forms(name)
    return tuple(exact or (label for label, other in classes.items() if forms & name_forms(other)))
