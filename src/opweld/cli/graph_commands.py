"""The commands that work on a model's graph. Each imports the compiler only when it runs."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from opweld.cli.engines import difference
from opweld.cli.inputs import gather_inputs, spell
from opweld.cli.options import Inputs, ModelPath, Rules, Shapes, extensions
from opweld.dsl.target import host
from opweld.errors import Error
from opweld.model import Executor, as_source, load
from opweld.runtime.threads import thread_count

_TOLERANCES = {"float16": 1e-2, "bfloat16": 5e-2}


class Stage(StrEnum):
    IMPORTED = "imported"
    OPTIMISED = "optimised"
    LOWERED = "lowered"
    FUSED = "fused"


def show(
    path: ModelPath,
    stage: Annotated[Stage, typer.Option(help="How far to compile it.")] = Stage.OPTIMISED,
    explain: Annotated[
        bool, typer.Option("--explain", help="List the rewrites and the near misses instead.")
    ] = False,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="OUT.opw", help="Save it, with its weights."),
    ] = None,
    rules: Rules = None,
) -> None:
    """Print a model's IR."""
    from opweld.compiler.driver import Compilation
    from opweld.graphs import read, write
    from opweld.passes.pipeline import RULES
    from opweld.rewrite.driver import near_misses

    if (output or explain) and stage not in (Stage.IMPORTED, Stage.OPTIMISED):
        raise typer.BadParameter("-o and --explain stop at optimised", param_hint="--stage")
    own = extensions(rules)
    module = read(path, operators=own["operators"])
    compilation = Compilation(module, host(), thread_count(None), rules=own["rules"])
    for reached in compilation.stages():
        if reached == stage:
            break
    if explain:
        print(f"{len(compilation.log.rewrites)} rewrites:")
        print("".join(f"  {rewrite}\n" for rewrite in compilation.log.rewrites), end="")
        misses = list(near_misses(module, [*own["rules"], *RULES]))
        print(f"{len(misses)} near misses:")
        print("".join(f"  {miss}\n" for miss in misses), end="")
    if output:
        write(module, output)
        print(f"wrote {output}")
    elif not explain:
        print(module, end="")


def verify(path: ModelPath, rules: Rules = None) -> None:
    """Check that a model is well formed."""
    from opweld.formats import text
    from opweld.formats.reading import read_model

    operators = extensions(rules)["operators"]
    source = as_source(path)
    assert isinstance(source, Path)
    is_text = path.suffix.lower() == text.SUFFIX
    module = (
        text.read(source, without_weights=True) if is_text else read_model(source, operators)
    ).module
    module.verify()
    print(f"{path} is well formed")


def check(
    path: ModelPath,
    inputs: Inputs = None,
    shapes: Shapes = None,
    rules: Rules = None,
    tolerance: Annotated[
        float | None,
        typer.Option(min=0, help="As a share of the largest output. 1e-4, or more for half types."),
    ] = None,
) -> None:
    """Compare native and reference results, and name the first rewrite or operation to differ."""
    from opweld.cli.check import Investigation
    from opweld.formats.reading import read_model
    from opweld.opset.interpreter import interpret

    own = extensions(rules)
    model = load(path, **own)
    feeds = gather_inputs(model, inputs or [], shapes or [])
    facts, program, feeds = model._variants.resolve(feeds)
    actual = Executor(program, feeds).run()
    module = read_model(as_source(path), own["operators"], facts).module
    expected = interpret(module, feeds)
    if tolerance is None:
        dtypes = {x.dtype.full_name for op in module.walk() for x in op.results}
        tolerance = max((_TOLERANCES.get(name, 1e-4) for name in dtypes), default=0)
    errors = {name: difference([actual[name]], [expected[name]]) for name in actual}
    for name, error in errors.items():
        print(f"{name}: {spell(actual[name])}  differs by {error:.1e} of its largest value")
    if max(errors.values(), default=0) > tolerance:
        raise Error(
            Investigation(module, feeds, list(expected.values()), own["rules"], tolerance).culprit()
        )
    print(f"native code agrees with the reference, to within {tolerance:g}")


def optimize(
    path: ModelPath,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="OUT.onnx", help="An .onnx or .opw file.")
    ],
    opset: Annotated[
        int | None, typer.Option(min=1, help="By default 20, or the model's own if that is later.")
    ] = None,
    rules: Rules = None,
) -> None:
    """Write a fused and folded model, as standard ONNX."""
    from opweld import graphs

    result = graphs.optimize(path, output, opset=opset, **extensions(rules))
    before, after = result.before, result.after
    print(f"{'operator':24}{'before':>8}{'after':>8}")
    for name in sorted(before | after):
        print(f"{name:24}{before[name]:8}{after[name]:8}")
    print(f"{'total':24}{before.total():8}{after.total():8}")
    print(f"wrote {output}, after {len(result.rewrites)} rewrites")
