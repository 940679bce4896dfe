"""ONNX Runtime's own operators, which its optimisers leave in published models."""

from opweld.formats.common.table import import_families

import_families(__name__, __path__)
