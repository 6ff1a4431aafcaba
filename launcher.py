"""The installed `ratt` command. __init__.py explains how `import ratt` finds its sibling here."""

import ratt


def main() -> int:
    return ratt.main()
