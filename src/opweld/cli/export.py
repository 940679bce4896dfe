"""`opweld export`."""

from pathlib import Path
from typing import Annotated

import typer

from opweld.cli.options import Rules, extensions
from opweld.dtypes import DType
from opweld.errors import Error


def export(
    folder: Annotated[Path, typer.Option("--output", "-o", metavar="DIR")],
    path: Annotated[Path | None, typer.Argument(metavar="[MODEL]")] = None,
    operator: Annotated[
        str | None, typer.Option("--op", help="An operator of opweld.ops, in place of a model.")
    ] = None,
    name: Annotated[
        str | None, typer.Option(help="What the files and functions start with.")
    ] = None,
    target: Annotated[
        str, typer.Option(help="Such as x86-64-v3 or aarch64-linux, in place of this CPU.")
    ] = "native",
    dtypes: Annotated[
        list[str] | None, typer.Option("--dtype", help="Only this dtype of the operator.")
    ] = None,
    rules: Rules = None,
) -> None:
    """Write NAME.h, NAME.o and NAME.weights, for a program in C or C++."""
    from opweld.dsl import features
    from opweld.dsl.target import named
    from opweld.export import files, header, models, operators
    from opweld.export.interface import Subject
    from opweld.formats.reading import read_model
    from opweld.model import as_source
    from opweld.ops.catalogue import CATALOGUE
    from opweld.runtime.threads import thread_count

    if (path is None) == (operator is None):
        raise typer.BadParameter("give either a model or --op")
    if rules if path is None else dtypes:
        raise typer.BadParameter("--dtype is for an operator, and --rules for a model")
    name = header.camel_case(path.stem if path else operator or "") if name is None else name
    header.check_name(name)
    machine = features.checkable(named(target))
    subject: Subject
    if path:
        own = extensions(rules)
        imported = read_model(as_source(path), own["operators"])
        subject = models.Model(imported, machine, thread_count(None), own["rules"])
    elif operator in CATALOGUE:
        chosen = [DType.named(each).full_name for each in dtypes or []]
        subject = operators.Operator(CATALOGUE[operator], machine, chosen)
    else:
        raise Error(f"there is no operator {operator}; `opweld kernels list` has them all")
    print("wrote", *files.write(subject, machine, folder, name))
