"""The installed `ratt` command. The modules import each other by plain name, so their folder goes first."""

import sys
from pathlib import Path


def main() -> int:
    sys.path.insert(0, str(Path(__file__).parent))
    import ratt

    return ratt.main()
