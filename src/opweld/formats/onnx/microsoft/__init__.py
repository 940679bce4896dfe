"""ONNX Runtime's own operators, which its optimisers leave in published models."""

from opweld.formats.onnx.microsoft import (  # noqa: F401
    attention,
    embeddings,
    few_bits,
    grouped,
    integer_products,
    layers,
    norms,
    quantised,
    rotary,
)
