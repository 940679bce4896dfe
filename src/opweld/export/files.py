"""Linking an export, and writing its three files."""

from pathlib import Path

from opweld.dsl import codegen, features
from opweld.dsl.routine import units_of
from opweld.dsl.target import Target
from opweld.errors import Error
from opweld.export import header
from opweld.export.interface import Subject, functions_of
from opweld.runtime import cache
from opweld.runtime.native import pool


def write(subject: Subject, target: Target, folder: Path, name: str) -> list[Path]:
    """The interface runs on any CPU, so that it can refuse one that the kernels would crash on."""
    functions, baseline = functions_of(subject, target), features.baseline(target)
    routines = [function.routine(name) for function in functions]
    kernels = dict.fromkeys(unit for program in subject.programs for unit in program.units)
    units = [*units_of([*routines, pool.parallel], baseline), *features.support(target), *kernels]
    code = codegen.one_object(units, baseline, {routine.name for routine in routines})
    declarations = header.text(name, f"{target.triple}, with {target.tiling.name}", functions)
    paths = [folder / f"{name}.{suffix}" for suffix in ("h", "o", "weights")]
    try:
        cache.write_whole(paths[2], subject.weights.write, cache.SHARED)
        cache.write_whole(paths[1], lambda file: file.write(code), cache.SHARED)
        cache.write_whole(paths[0], lambda file: file.write(declarations.encode()), cache.SHARED)
    except OSError as error:
        raise Error(f"cannot write {folder}: {error.strerror}") from None
    return paths
