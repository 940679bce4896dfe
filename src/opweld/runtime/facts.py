"""What a variant of a model is compiled for, beyond what its file says."""

from typing import NamedTuple

# An i64[2] input of a program that draws random numbers: entropy, and the number of the run.
RANDOM_STATE = "opweld:random state"


class Facts(NamedTuple):
    """
    Attributes:
        overridden: the initializers that the call replaces.
        ranks: of each given input that is unranked, optional or a sequence. It is None for a
            sequence whose items differ in rank, and the whole is None until there is a call.
        distinct_sizes: whether sizes that share a name may differ.
        answers: the elements of each tensor that translation has asked for, in turn.
    """

    overridden: tuple[str, ...] = ()
    ranks: tuple[tuple[str, int | None], ...] | None = None
    distinct_sizes: bool = False
    answers: tuple[tuple[float, ...], ...] = ()


NO_FACTS = Facts()
