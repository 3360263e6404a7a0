"""The `moorage` command."""

import signal
import sys

from moorage import _native


def main() -> int:
    """Runs the command, and returns its exit status."""
    # Python's handler only sets a flag, which the command never looks at.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.run_command(sys.executable, sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
