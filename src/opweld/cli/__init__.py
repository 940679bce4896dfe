"""The `opweld` command."""

import sys

from opweld.errors import Error


def main() -> None:
    from opweld.cli.commands import app  # so that importing a sibling does not load every command

    try:
        app(prog_name="opweld")
    except Error as error:
        sys.exit(f"error: {error}")
