"""How every command ends: with a message and an exit status, never a traceback for what the user can put right."""

import io
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from registry.errors import UserError


def exit_status(command: Callable[[], object]) -> int:
    """Runs a command: 0 if it succeeds, 1 after an error's message, 130 if it is interrupted."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # its encoding may lack a letter of a user's name
    try:
        with _interruptible():
            command()
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # the reader, such as head, has seen enough
        sys.stdout = None
    except OSError as error:
        place = f"{error.filename2 or error.filename}: " if error.filename else ""
        print(
            f"error: {place}{error.strerror or error}. Check the path, its permissions and the free space, then run "
            "the same command again.",
            file=sys.stderr,
        )
        return 1
    except KeyboardInterrupt:
        print("\nStopped. The same command goes on from here.", file=sys.stderr)
        return 130
    return 0


@contextmanager
def _interruptible() -> Iterator[None]:
    """Makes Ctrl-C, and a scheduler's SIGTERM, raise `KeyboardInterrupt`, so that work in hand is saved."""
    received = []

    def interrupt(number: int, _: object) -> None:
        received.append(number)
        raise KeyboardInterrupt

    before = {number: signal.signal(number, interrupt) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    except Exception:
        if received:  # a library that is interrupted while it is being imported raises an error of its own
            raise KeyboardInterrupt from None
        raise
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _is_our_command() -> bool:
    """Returns whether this process is the console script, or `python -m` with one of our modules."""
    program = next(iter(sys.argv), "")
    module = sys.orig_argv[-len(sys.argv)] if program == "-m" else ""
    return Path(program).stem == "fssbench" or module.startswith(("protocols.", "reports."))


if _is_our_command():  # until the command starts there is nothing to save, only libraries to import
    signal.signal(signal.SIGINT, lambda *_: os._exit(130))
