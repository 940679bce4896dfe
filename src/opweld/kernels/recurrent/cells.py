"""The standard cells of `opset/recurrent.py`, on vectors of hidden units."""

from collections.abc import Mapping

from opweld.dsl.maths import exp, tanh
from opweld.dsl.values import Val, maximum

Gates = Mapping[str, Val]


def _sigmoid(x: Val) -> Val:
    return 1 / (1 + exp(-x))


def next_states(given: Gates, recalled: Gates, h: Val, *memory: Val) -> list[Val]:
    """The gates are the projections of the input and of `h`. Their names tell the cell."""
    total = {name: given[name] + recalled[name] for name in given}
    if "f" in total:
        c = _sigmoid(total["f"]) * memory[0] + _sigmoid(total["i"]) * tanh(total["c"])
        return [_sigmoid(total["o"]) * tanh(c), c]
    if "z" in total:
        update, new = _sigmoid(total["z"]), tanh(given["n"] + _sigmoid(total["r"]) * recalled["n"])
        return [(1 - update) * new + update * h]
    return [tanh(total["t"]) if "t" in total else maximum(total["p"], 0)]
