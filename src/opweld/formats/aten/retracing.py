"""Tracing an exported program again, to decompose the operators that have no translation."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.value_ranges import ValueRanges

from opweld.formats.aten.composites import correct_composites
from opweld.formats.aten.signature import given
from opweld.formats.aten.sizes import linear_form
from opweld.formats.aten.table import decompositions
from opweld.formats.aten.translator import example_of

_SMALL = 128


def pin(program: Any, sizes: Iterator[int]) -> None:
    """Give the inputs these sizes, in turn, in place of their symbols."""
    for node in given(program):
        if isinstance(example := example_of(node), torch.Tensor):
            with example.fake_mode:  # type: ignore[attr-defined]
                node.meta["val"] = example.new_empty([next(sizes) for _ in example.shape])
        elif isinstance(example, torch.SymInt):
            node.meta["val"] = next(sizes)


def retraced(program: Any) -> tuple[Any, list[str]]:
    """The decomposed program, and the guards that it adds, in terms of PyTorch's symbols."""
    program._guards_code = []  # PyTorch would execute them
    correct_composites(program.graph_module)
    env = torch.export.exported_program._get_shape_env(program.graph_module)  # type: ignore[no-untyped-call]
    if env is None:
        return program.run_decompositions(decompositions()), []
    _keep_only_symbols(env)
    # As the export did. Otherwise each question about strides would add a guard against size 1.
    for symbol, span in env.var_to_range.items():
        if span.lower < 2 <= min(span.upper, env.backed_var_to_val.get(symbol, 0)):
            env.var_to_range[symbol] = ValueRanges(2, span.upper)
    orderings, symbols = _noting_orderings(env), set(env.backed_var_to_val)
    decomposed = program.run_decompositions(decompositions())
    # Tracing gives even a constant integer input a symbol.
    constants = {s: value for s, value in env.backed_var_to_val.items() if s not in symbols}
    guards = [expr.xreplace(constants) for expr in (*(x.expr for x in env.guards), *orderings)]
    limits = [limit for guard in set(guards) for limit in _limits(guard, env.backed_var_to_val)]
    return decomposed, sorted(set(map(PythonPrinter().doprint, [*guards, *limits])))


def _limits(guard: Any, traced: dict[Any, Any]) -> Iterator[Any]:
    """Bounds that keep out the small sizes at which a guard on floats fails.

    Only a run can check such a guard, which is too late to choose a variant.
    """
    if any(each.is_Float for each in guard.atoms()) and guard.free_symbols <= traced.keys():
        for symbol in guard.free_symbols:
            alone = guard.xreplace({s: n for s, n in traced.items() if s != symbol})
            sizes = range(min(traced[symbol], _SMALL), 0, -1)
            failing = (size for size in sizes if not alone.subs(symbol, size))
            yield from (symbol > size for size in itertools.islice(failing, 1))


def _keep_only_symbols(env: Any) -> None:
    """Loading files a size such as 2*n among the symbols, where tracing fails on it."""
    for expr in [each for each in env.var_to_range if not each.is_Symbol]:
        del env.var_to_range[expr]
    for expr in [each for each in env.backed_var_to_val if not each.is_Symbol]:
        value = env.backed_var_to_val.pop(expr)
        if form := linear_form(expr):
            scale, root, offset = form
            env.backed_var_to_val.setdefault(root, (value - offset) // scale)


def _noting_orderings(env: Any) -> list[Any]:
    """A list that gains each answer such as `n > 1`. One that a range gives leaves no guard.

    A question that has a default answer is only about a faster way, and any answer to it is right.
    """
    found, evaluate = [], env.evaluate_sym_node

    def noting(node: Any, size_oblivious: bool = False, fallback_value: Any = None) -> Any:
        expr, answer = node.expr, evaluate(node, size_oblivious, fallback_value)
        is_ordering = getattr(expr, "rel_op", "") in ("<", "<=", ">", ">=")
        if is_ordering and fallback_value is None and node.hint is not None:
            found.append(expr if answer else ~expr)
        return answer

    env.evaluate_sym_node = noting
    return found
