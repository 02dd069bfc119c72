"""How every command ends: with a message and an exit status, never a traceback for what the user can put right."""

import io
import signal
import sys
from collections.abc import Callable

from registry.errors import UserError


def exit_status(command: Callable[[], object]) -> int:
    """Runs a command: 0 if it succeeds, 1 after an error's message, 130 if it is interrupted."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # its encoding may lack a letter of a user's name
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # a scheduler's stop saves work as Ctrl-C does
    try:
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
    finally:
        signal.signal(signal.SIGTERM, before)
    return 0
