"""The intermediate representation: typed SSA values and operations with regions."""

from opweld.ir.builder import Builder, build_module
from opweld.ir.composite import Composite, composite
from opweld.ir.context import current_builder
from opweld.ir.definition import Definition, Trait, count_axis, primitive, structural, yield_
from opweld.ir.graph import Block, Module, Operand, Operation, Region, Value
from opweld.ir.printer import explain, format_module
from opweld.ir.requirements import Invalid, check
from opweld.ir.sizes import Shape, Size, Symbol
from opweld.ir.types import Location, TensorType
from opweld.ir.verifier import verify

__all__ = [
    "Block",
    "Builder",
    "Composite",
    "Definition",
    "Invalid",
    "Location",
    "Module",
    "Operand",
    "Operation",
    "Region",
    "Shape",
    "Size",
    "Symbol",
    "TensorType",
    "Trait",
    "Value",
    "build_module",
    "check",
    "composite",
    "count_axis",
    "current_builder",
    "explain",
    "format_module",
    "primitive",
    "structural",
    "verify",
    "yield_",
]
