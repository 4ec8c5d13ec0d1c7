"""The command line, for `python -m benchbench`."""

import sys

from benchbench._cli import main

if __name__ == "__main__":
    sys.exit(main())
