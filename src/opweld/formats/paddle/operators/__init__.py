"""Translations of Paddle's operators, by their names in Paddle 3. Importing fills the table."""

from opweld.formats.paddle.operators import (  # noqa: F401
    arithmetic,
    arrays,
    images,
    indexing,
    layers,
    recurrent,
    reductions,
    shapes,
    windows,
)
