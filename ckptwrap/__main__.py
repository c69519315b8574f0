"""`python -m ckptwrap`."""

import sys

from ckptwrap.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
