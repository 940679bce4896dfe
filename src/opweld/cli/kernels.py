"""`opweld kernels`: listing kernel variants, explaining the choice, and building kernel packs."""

import ast
import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from opweld.dtypes import DType
from opweld.errors import Error

if TYPE_CHECKING:
    from opweld.kernels.core.declaration import Declaration, Tensor

app = typer.Typer(help="List, explain and prebuild kernels.", no_args_is_help=True)

Names = Annotated[list[str] | None, typer.Argument(metavar="[NAME]...", help="By default, all.")]


def _variants() -> "dict[str, list[Declaration]]":
    """The kernel variants of the library's operators, then of all other operations."""
    from opweld.kernels.core.declaration import Device
    from opweld.kernels.core.registry import KERNELS
    from opweld.ops.catalogue import CATALOGUE

    exposed = {spec.definition for spec in CATALOGUE.values()}
    others = {d.name: [k.declaration for k in ks] for d, ks in KERNELS.items() if d not in exposed}
    return {
        name: [variant for device in Device for variant in spec.variants_on(device)]
        for name, spec in CATALOGUE.items()
    } | others


def _known(name: str, table: dict[str, Any]) -> str:
    if name not in table:
        raise Error(f"there is no operator {name}; there are {', '.join(sorted(table))}")
    return name


@app.command("list")
def list_(
    names: Names = None,
    pack: Annotated[Path | None, typer.Option(help="List what this pack holds.")] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the declarations as JSON.")
    ] = False,
) -> None:
    """List each operator's variants."""
    from opweld.ops.specification import declared
    from opweld.store.kernel_pack import open_pack

    if pack:
        for each in open_pack(pack):
            if not names or each.graph.operator in names:
                print(each.path.relative_to(pack.absolute()), each.mismatch() or "usable")
        return
    table = _variants()
    chosen = {_known(name, table): table[name] for name in names or table}
    if as_json:
        print(json.dumps({k: list(map(declared, v)) for k, v in chosen.items()}, indent=1))
        return
    for name, variants in chosen.items():
        print(*(f"{name}{variant}" for variant in variants), sep="\n")


def _operand(text: str) -> "Tensor":
    from opweld.kernels.core.declaration import Tensor
    from opweld.kernels.core.formats import Format

    found = re.fullmatch(
        r"(\w+)\[((?:\d+(?:,\d+)*)?)\](?::(\w+))?", text.replace(" ", ""), re.ASCII
    )
    if not found or (found[3] or "ND") not in Format.__members__:
        raise typer.BadParameter(
            f"{text!r} is not like float32[8,3] or float32[1,8,4,4]:NHWC; "
            f"the formats are {', '.join(Format)}"
        )
    dtype = DType.__members__.get(found[1]) or DType.named(found[1])
    return Tensor(dtype, tuple(map(int, re.findall(r"\d+", found[2]))), Format(found[3] or "ND"))


def _value(text: str) -> Any:
    for parse in (ast.literal_eval, float):
        try:
            return parse(text)
        except (SyntaxError, TypeError, ValueError):
            continue
    return text


@app.command()
def explain(
    name: str,
    operands: Annotated[list[str], typer.Argument(metavar="DTYPE[SHAPE][:FORMAT]...")],
    attributes: Annotated[
        list[str] | None, typer.Option("--attr", metavar="NAME=VALUE", help="An attribute.")
    ] = None,
    device: Annotated[str, typer.Option(help="Where the operands are: cpu or cuda.")] = "cpu",
) -> None:
    """Say which variant is chosen for these operands, and why each other lost.

    Only the declarations are asked. A call checks sizes and attributes too.
    """
    from opweld.kernels.core.declaration import Device, Request, choose, verdicts
    from opweld.ops.catalogue import CATALOGUE

    if device not in list(Device):
        raise typer.BadParameter(f"{device!r} is not a device; there are {', '.join(Device)}")
    table = _variants()
    variants = table[_known(name, table)]
    ports, names = variants[0].inputs, [each.name for each in variants[0].attributes]
    given = {key: _value(text) for key, _, text in (a.partition("=") for a in attributes or [])}
    for key in given.keys() - names:
        raise Error(f"{name} has no attribute {key}; it has {', '.join(names) or 'none'}")
    if len(operands) > len(ports) and not (ports and ports[-1].param_type == "dynamic"):
        raise Error(f"{name} takes {len(ports)} operands, not {len(operands)}")
    defaults = CATALOGUE[name].definition.defaults if name in CATALOGUE else {}
    defaults = {key: value for key, value in defaults.items() if not isinstance(value, type)}
    request = Request(list(map(_operand, operands)), None, defaults | given, Device(device))
    print(verdicts(variants, request))
    if choose(variants, request) is None:
        raise Error(f"no variant of {name} takes these operands")


@app.command()
def build(
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    names: Annotated[list[str] | None, typer.Option("--op", help="Only this operator.")] = None,
    dtypes: Annotated[list[str] | None, typer.Option("--dtype", help="Only this dtype.")] = None,
    used: Annotated[
        bool, typer.Option("--used", help="Only the kernels that programs here have used.")
    ] = False,
    cpu: Annotated[
        str | None, typer.Option(help="x86-64-v2, x86-64-v3 or x86-64-v4, in place of this one.")
    ] = None,
) -> None:
    """Compile operators into a pack. With no choice of them, an existing pack is rebuilt."""
    from opweld.backend.target import host, named
    from opweld.compiler.diagnostics.progress import Progress
    from opweld.ops import packs
    from opweld.ops.catalogue import CATALOGUE
    from opweld.store.kernel_pack import cached_kernels

    target = named(cpu) if cpu else host()
    chosen = [_known(name, CATALOGUE) for name in names or CATALOGUE]
    dtypes = [DType.named(name).full_name for name in dtypes or []]
    wanted = packs.graphs_in(folder)
    if used:
        for graph, interface in packs.graphs_in(cached_kernels()).items():
            if graph.operator in chosen and (not dtypes or graph.dtypes[-1] in dtypes):
                wanted[graph] = interface
    elif names or dtypes or not wanted:
        for name in chosen:
            wanted |= packs.usual_graphs(CATALOGUE[name], dtypes)
    with Progress() as progress:
        for done, _ in enumerate(packs.build(folder, wanted, target)):
            progress.show("building", done, len(wanted))
    print(f"wrote {len(wanted)} kernels to {folder}; set OPWELD_KERNELS to it")
