"""The error that users see, without a traceback."""

import difflib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class UserError(Exception):
    """An error that the user can put right. The message gives the cause and the remedy."""


class NoData(UserError):
    """A split of a data set is not there at all."""


@contextmanager
def located(place: str) -> Iterator[None]:
    """Puts a place, such as a file's name, in front of the message of any `UserError`."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{place}: {error}") from None


def cause_of(error: Exception) -> str:
    """Returns the first sentence of a library's error, without its source location, to quote in a message."""
    first = re.sub(r"^\[\S+:\d+\] ", "", str(error).strip().partition("\n")[0]).partition(". ")[0]
    return first[:160].rstrip(".: ")


def nearest(name: str, known: Iterable[str]) -> str:
    """Returns " Did you mean '…'?" with the closest known name, or an empty string if none is close."""
    return "".join(f" Did you mean '{near}'?" for near in difflib.get_close_matches(name.lower(), list(known), n=1))


def unknown(kind: str, name: str, known: Iterable[str]) -> UserError:
    """Returns the error for a name that is not among `known`, with a suggestion and the choices."""
    choices = sorted(set(known))
    return UserError(f"Unknown {kind} '{name}'.{nearest(name, choices)} Choose from: {', '.join(choices)}.")
