"""The command line. Nothing outside this package prints."""

import atexit
import gc
import os
import signal
import sys
from contextlib import suppress

from shuffledet.errors import InputError, RunError


def main() -> None:
    # Importing torch makes a million objects that live to the end. Searching them for cycles, then and at
    # exit, would add a third to a short command.
    gc.set_threshold(600_000)
    atexit.register(gc.freeze)
    from shuffledet.cli.commands import app
    from shuffledet.cli.terminal import complain

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(prog_name="shuffledet")
    except SystemExit as stop:
        if not stop.code:
            _exit_at_once()
        raise
    except InputError as error:
        complain(str(error))
        sys.exit(2)
    except RunError as error:
        complain(str(error))
        sys.exit(1)
    except OSError as error:  # such as a full disk
        complain(f"{error.filename}: {error.strerror}" if error.filename else str(error.strerror or error))
        sys.exit(2 if isinstance(error, _WRONG_PATH) else 1)


def _exit_at_once() -> None:
    """Taking torch apart costs a fifth of a second, and all our files are closed by now. A plug-in's may not be,
    and a profiler has yet to report."""
    registry = sys.modules.get("shuffledet.model.registry")
    if not registry or registry.plugins_have_run() or sys.getprofile() or sys.gettrace():
        return
    atexit._run_exitfuncs()
    with suppress(OSError):  # the usual exit reports it
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)


_WRONG_PATH = (FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError, PermissionError)
