"""`python -m purepen`."""

import sys

from purepen._cli import main

if __name__ == "__main__":
    sys.exit(main())
