"""The `ketch` command."""

import signal
import sys

from ketch import _native


def main() -> int:
    # Python's handler would wait for the command to end. A signal that the parent ignores has none.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.run_command(sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
