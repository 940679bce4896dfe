"""Naming the node that an operation, or an error, comes from."""

from collections.abc import Iterator
from contextlib import contextmanager

from opweld.errors import Error
from opweld.formats.common.specialiser import NeededValue
from opweld.ir import Location, current_builder


@contextmanager
def at_node(kind: str, location: Location, result: str, *, nests: bool = False) -> Iterator[None]:
    """With `nests`, an error that names a node inside this one names this one too."""
    builder = current_builder()
    enclosing = builder.location, builder.result_name
    builder.location, builder.result_name = location, result
    try:
        yield
    except NeededValue as needed_value:
        if " of node " not in needed_value.subject:
            needed_value.subject += f" of {location}"
        raise
    except Error as error:
        if "\n" not in str(error):  # or it names its place already
            error.args = (f"{kind}: {error}\n    from {location}",)
        elif nests:
            error.args = (f"{error}\n    at or within {kind} {location}",)
        raise
    finally:
        builder.location, builder.result_name = enclosing
