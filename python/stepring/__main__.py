"""The `stepring` command, which is also `python -m stepring`."""

import signal
import sys

from . import _core


def main() -> int:
    """Run the command line, and return its exit status."""
    # The command ends cleanly on Ctrl-C. Python's own handler would raise afterwards.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _core.run_command(sys.argv)


if __name__ == "__main__":
    sys.exit(main())
