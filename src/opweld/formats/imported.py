"""What reading a model gives, whatever its format."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from opweld.ir import Module, Value

# A user's translations of operators, by a name such as "com.example.Swish".
Operators = Mapping[str, Callable[..., Value | Sequence[Value]]]


class Imported(NamedTuple):
    module: Module
    files: tuple[str, ...] = ()  # others that were read, relative to the model's folder
    overridable: tuple[str, ...] = ()  # constants that a caller may replace
    size_names: Mapping[str, Mapping[int, str]] = {}  # what the file calls the outputs' axes
    original: Any = None  # the ONNX model, for its metadata and its count of operators
