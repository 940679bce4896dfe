"""The default domain. Importing a family registers its translations.

An operator that none of them has is translated as the function body in its schema.
"""

from opweld.formats.onnx.operators import (  # noqa: F401
    algebra,
    arithmetic,
    casts,
    control,
    detection,
    images,
    indexing,
    ngrams,
    norms,
    ordering,
    quantised,
    random,
    recurrent,
    sequences,
    shapes,
    signals,
    windows,
)
