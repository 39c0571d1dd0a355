"""The command line. Nothing outside this package prints."""

import atexit
import gc
import os
import signal
import sys
import warnings
from contextlib import suppress
from time import monotonic

from shuffledet import fast
from shuffledet.errors import InputError, RunError
from shuffledet.fast.allocator import keep_freed_memory

STARTED = monotonic()  # torch is not imported yet, and --time counts that too


def main() -> None:
    # Importing torch makes a great many objects that live to the end. Searching them for cycles, then and at
    # exit, would add a third to a short command.
    gc.set_threshold(600_000)
    atexit.register(gc.freeze)
    from shuffledet.cli.commands import app
    from shuffledet.cli.terminal import complain

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    warnings.filterwarnings("ignore", "Image size .* exceeds limit")  # Pillow's; we have our own
    try:
        with keep_freed_memory():
            app(prog_name="shuffledet")
    except (InputError, RunError) as error:
        complain(str(error))
        sys.exit(2 if isinstance(error, InputError) else 1)
    except OSError as error:  # such as a full disk
        complain(f"{error.filename}: {error.strerror}" if error.filename else str(error.strerror or error))
        sys.exit(2 if isinstance(error, _WRONG_PATH) else 1)


def program() -> None:
    """The installed command. It ends without taking torch apart, which costs a fifth of a second: our files
    are closed by then. A plug-in's may not be."""
    try:
        main()
    except SystemExit as stop:
        plugins = sys.modules.get("shuffledet.model.plugins")
        if (
            fast.enabled()
            and not stop.code
            and plugins
            and not plugins.have_run()
            and hasattr(atexit, "_run_exitfuncs")
        ):
            atexit._run_exitfuncs()
            with suppress(OSError):  # the usual exit reports it
                sys.stdout.flush()
                sys.stderr.flush()
                os._exit(0)
        raise


_WRONG_PATH = (FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError, PermissionError)
