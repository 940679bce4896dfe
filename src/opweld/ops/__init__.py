"""Operators on NumPy, PyTorch and other DLPack tensors. docs/operators.md describes them.

`__init__.pyi` has their signatures. tools/generate_operator_files.py writes it.
"""

from opweld.ops.catalogue import CATALOGUE
from opweld.ops.executor import Executor
from opweld.ops.operator import Operator
from opweld.ops.programs import PROGRAMS

use_pack = PROGRAMS.use_pack
globals().update({name: Operator(spec) for name, spec in CATALOGUE.items()})
__all__ = ["Executor", "use_pack", *CATALOGUE]
