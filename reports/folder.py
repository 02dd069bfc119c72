"""Reads what runs left in an output folder."""

from pathlib import Path
from typing import NamedTuple, TypeVar

from registry import UserError
from registry.invocations import Invocation
from registry.profiles import Profile
from registry.results import Result
from registry.storage import Stored, bulk_loading
from registry.studies import StudyRun
from reports.history import History

Kind = TypeVar("Kind", bound=Stored)


class Folder(NamedTuple):
    """An output folder's records, without duplicates, and an error message for each file that cannot be read."""

    path: Path
    results: list[Result]
    profiles: list[Profile]
    studies: list[StudyRun]
    history: History
    errors: list[str]


def read_folder(path: Path) -> Folder:
    """Reads `results`, `profiles`, `studies` and `invocations`, with any folders that were copied into them."""
    errors: list[str] = []
    results = {}
    for result in _read(Result, path / "results", errors):
        results[result.identity, result.protocol.fold, result.protocol.seed] = result
    profiles = {profile.identity: profile for profile in _read(Profile, path / "profiles", errors)}
    if not results and not profiles:
        nothing = f"{path / 'results'} holds no readable result. Give the --out folder of a finished run."
        raise UserError(" ".join([nothing, *errors]))
    studies = _read(StudyRun, path / "studies", errors)
    history = History(_read(Invocation, path / "invocations", errors))
    return Folder(path, [*results.values()], [*profiles.values()], studies, history, errors)


@bulk_loading()
def _read(kind: type[Kind], folder: Path, errors: list[str]) -> list[Kind]:
    records = []
    for file in sorted(folder.rglob("[!.]*.json")):
        try:
            records.append(kind.load(file))
        except UserError as error:
            errors.append(str(error))
        except OSError as error:
            errors.append(f"{file} cannot be read ({error.strerror}). Restore it, or move it away.")
    return records
