"""The `layerkeep` command: argument parsing and printing, nothing else."""

import errno
import io
import os
import re
import sys
from collections.abc import Sequence

from layerkeep.cli.app import app
from layerkeep.cli.notices import notices_on_stderr, print_note
from layerkeep.system.errors import LayerkeepError


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit. A user's mistake exits with status 2 and no traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a class's name may not fit the locale
    try:
        with notices_on_stderr():
            try:
                app(args=arguments, prog_name="layerkeep")
            finally:
                sys.stdout.flush()  # so that a full disk shows here, and not while Python exits
    except LayerkeepError as error:
        print_note(f"Error: {error}", "red")
        sys.exit(2)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EPIPE):
            raise
        try:
            sys.stdout.flush()
        except OSError:  # Python would try that again as it exits
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if error.errno == errno.EPIPE:  # the reader, such as head, has had enough
            sys.exit(1)
        place = error.filename or "the output, or a temporary file"
        print_note(
            f"Error: Cannot write {place} ({error.strerror}). Free some space there or in $TMPDIR.", "red"
        )
        sys.exit(2)
    except (MemoryError, RuntimeError) as error:
        # On a CPU, torch has no error type of its own for this.
        if isinstance(error, RuntimeError) and not re.search("allocate memory|out of memory", str(error)):
            raise
        print_note("Error: Out of memory. Choose a smaller model, image size, text length or batch.", "red")
        sys.exit(2)
