"""Building packs: folders of compiled operators that a deployment loads without compiling."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from opweld.backend.target import Target
from opweld.dsl.layout import Layout
from opweld.errors import Error
from opweld.ops import planning
from opweld.ops.arrange.interpreter import Strided
from opweld.ops.arrange.roles import Attributes, Ints
from opweld.ops.graph import compilation
from opweld.ops.operands import Description
from opweld.ops.specification import Specification
from opweld.store.cache import get_or_compile
from opweld.store.kernel_pack import Graph, KernelEntry, kernels_in

Graphs = dict[Graph, dict[str, Any]]  # each with its declaration
_Samples = Sequence[tuple[Sequence[Ints], Attributes]]
# The values to try for an attribute that a variant leaves open.
_ANY_VALUE: dict[str, list[Any]] = {"float": [1.25], "bool": [False, True]}


def usual_graphs(spec: Specification, dtypes: Collection[str] = ()) -> Graphs:
    """The graphs that cover each of the operator's variants, for tensors of the usual ranks."""
    return graphs_for(spec, dtypes, list(spec.arrangement.samples(len(spec.operands))))


def graphs_for(spec: Specification, dtypes: Collection[str], samples: _Samples) -> Graphs:
    graphs: Graphs = {}
    for variant in spec.variants:
        dtype = variant.inputs[spec.dtype_operands[0]].dtype
        assert dtype is not None
        if dtypes and dtype.full_name not in dtypes:
            continue
        values = {
            name: _ANY_VALUE[type] if value is None else [value]
            for name, type, value in variant.attributes
            if value is not None or type in _ANY_VALUE
        }
        for (shapes, given), chosen in itertools.product(
            samples, itertools.product(*values.values())
        ):
            strides: list[Any] = [Layout.dense(shape).strides for shape in shapes]
            inputs = [
                Description(port.dtype or dtype, Strided(*geometry))
                for port, *geometry in zip(variant.inputs, shapes, strides, strict=True)
            ]
            options = dict(zip(values, chosen, strict=True)) | dict(given)
            graph, interface, _ = planning.decide(spec, inputs, None, options)
            graphs[graph] = interface
    return graphs


def graphs_in(path: Path) -> Graphs:
    return {each.graph: each.interface for each in kernels_in(path)}


def build(path: Path, wanted: Graphs, target: Target) -> Iterator[Graph]:
    """Add these graphs to a pack, and yield each when it is saved."""
    if not wanted:
        raise Error("no kernel fits that choice of operators and dtypes")
    for graph, interface in wanted.items():
        image = get_or_compile(compilation(graph, target).image)
        KernelEntry(graph, interface, path, target).save(image)
        yield graph
