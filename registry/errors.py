"""The error that users see, without a traceback."""

import difflib
import re
from collections.abc import Iterable


class UserError(Exception):
    """Something that the user can put right. The message gives the cause and the remedy."""


class NoData(UserError):
    """A split of a data set is not there at all."""


def cause_of(error: Exception) -> str:
    """The first sentence of a library's message, without the place in its source, to quote within one of ours."""
    first = re.sub(r"^\[\S+:\d+\] ", "", str(error).strip().partition("\n")[0]).partition(". ")[0]
    return first[:160].rstrip(".: ")


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence, after a space, that suggests the nearest match; empty if nothing is near."""
    return "".join(f" Did you mean '{near}'?" for near in difflib.get_close_matches(name.lower(), list(known), n=1))


def unknown(kind: str, name: str, known: Iterable[str]) -> UserError:
    """The error for a name that is not among `known`."""
    choices = sorted(set(known))
    return UserError(f"Unknown {kind} '{name}'.{nearest(name, choices)} Choose from: {', '.join(choices)}.")
