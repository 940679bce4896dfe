"""Linking an export, and writing its three files."""

from pathlib import Path

from opweld.backend import codegen
from opweld.backend.target import Target
from opweld.dsl import features
from opweld.dsl.routine import units_of
from opweld.export import header
from opweld.export.interface import Subject, functions_of
from opweld.runtime.native import pool
from opweld.store import writing


def write(subject: Subject, target: Target, folder: Path, name: str) -> list[Path]:
    """The wrapper is built for the baseline CPU, so it can report one that is too old."""
    functions, baseline = functions_of(subject, target), features.baseline(target)
    routines = [function.routine(name) for function in functions]
    kernels = dict.fromkeys(unit for program in subject.programs for unit in program.units)
    units = [*units_of([*routines, pool.parallel], baseline), *features.support(target), *kernels]
    code = codegen.one_object(units, baseline, {routine.name for routine in routines})
    declarations = header.text(name, f"{target.triple}, with {target.tiling.name}", functions)
    paths = [folder / f"{name}.{suffix}" for suffix in ("h", "o", "weights")]
    writing.make_folders(folder)
    with writing.replacing(*reversed(paths)) as (weights_draft, code_draft, header_draft):
        with weights_draft.open("wb") as file:
            subject.weights.write(file)
        code_draft.write_bytes(code)
        header_draft.write_bytes(declarations.encode())
    return paths
