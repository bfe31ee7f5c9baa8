"""`python -m instep` is the same program as `instep`."""

import sys

from instep.cli._main import main

if __name__ == "__main__":
    sys.exit(main())
