"""Mathematical functions of vectors. docs/accuracy.md has their measured error."""

from opweld.dsl.maths.exponential import exp, exp_weight
from opweld.dsl.maths.floats import sqrt
from opweld.dsl.maths.hyperbolic import tanh
from opweld.dsl.maths.logarithm import log
from opweld.dsl.maths.powers import positive_power
from opweld.dsl.maths.products import twice_the_sign
from opweld.dsl.maths.special import erf

__all__ = [
    "erf",
    "exp",
    "exp_weight",
    "log",
    "positive_power",
    "sqrt",
    "tanh",
    "twice_the_sign",
]
