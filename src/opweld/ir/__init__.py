"""The intermediate representation: typed SSA values and operations with regions."""

from opweld.dtypes import DType
from opweld.ir.builder import Builder, build_module
from opweld.ir.composite import Composite, composite
from opweld.ir.context import current_builder
from opweld.ir.definition import Definition, count_axis, primitive, structural, yield_
from opweld.ir.graph import Block, Module, Operand, Operation, Region, Value
from opweld.ir.parser import parse
from opweld.ir.requirements import Invalid, Malformed, check
from opweld.ir.sizes import Shape, Size, Symbol
from opweld.ir.traits import Trait
from opweld.ir.types import Location, TensorType

__all__ = [
    "Block",
    "Builder",
    "Composite",
    "DType",
    "Definition",
    "Invalid",
    "Location",
    "Malformed",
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
    "parse",
    "primitive",
    "structural",
    "yield_",
]
