"""The traits of an operation."""

from enum import Flag, auto


class Trait(Flag):
    """Facts that passes rely on, so that none of them lists operations by name."""

    NONE = 0
    ELEMENTWISE = auto()
    COMMUTATIVE = auto()
    ASSOCIATIVE = auto()
    REDUCTION = auto()  # over the attribute `axes`, which stay in the result with size 1
    VIEW = auto()  # the same elements, addressed another way
    TERMINATOR = auto()
    MAY_FAULT = auto()  # on some data, so it must not run unless the model reaches it
    TRANSIENT = auto()  # computed in every call, even from weights, since it is too large to keep
    PYTHON = auto()  # the user asked for its reference function to be what runs
    INTERNAL = auto()  # made by the compiler for one target, and never part of a stored model
