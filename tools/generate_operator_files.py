"""Writes what the catalogue of operators decides: their type stubs, and the manual's table."""

import re
import subprocess
import sys
from pathlib import Path

from opweld.dtypes import FLOATS, INTEGERS
from opweld.ops.arrange.roles import ELEMENTWISE
from opweld.ops.catalogue import CATALOGUE

ROOT = Path(__file__).parents[1]
STUB, MANUAL = ROOT / "src/opweld/ops/__init__.pyi", ROOT / "docs/operators.md"
PREAMBLE = '''# Written by tools/generate_operator_files.py.

import os
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, TypeVar

from opweld.ops.executor import Executor as Executor

_T = TypeVar("_T")
_Ints: TypeAlias = int | Sequence[int]
_Math: TypeAlias = Literal["keep_dtype", "allow_fp32_down_precision", 0, 1]

def use_pack(path: str | os.PathLike[str]) -> None:
    """Take kernels from a folder that `opweld kernels build` wrote. It is only read."""
'''


def annotation(spec, name):
    """The result is of the first tensor's kind."""
    if name in spec.operands:
        return "_T" if name == spec.operands[0] else "Any"
    if name in ("out", "math"):
        return {"out": "_T | None", "math": "_Math"}[name]
    text = "_Ints" if spec.takes_tuple(name) else spec.definition.annotations[name].__name__
    return text + " | None" * (spec.signature.parameters[name].default is None)


def parameters(spec):
    pieces = []
    for name, parameter in spec.signature.parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in pieces:
            pieces.append("*")
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        pieces.append(f"{name}: {annotation(spec, name)}{default}")
    return ", ".join(pieces)


def stub():
    classes, lines = {}, [PREAMBLE]
    for spec in CATALOGUE.values():
        if (listed := parameters(spec)) not in classes:
            classes[listed] = name = f"_Like{spec.name.title().replace('_', '')}"
            lines.append(f"class {name}:")
            lines.append(f"    def __call__(self, {listed}) -> _T: ...")
            lines.append(f"    def plan(self, {listed}) -> Executor[_T]: ...")
    for spec in CATALOGUE.values():
        lines.append(f'{spec.name}: {classes[parameters(spec)]}\n"""{spec.summary}"""')
    command = [sys.executable, "-m", "ruff", "format", "--stdin-filename", str(STUB)]
    return subprocess.run(
        command, input="\n".join(lines), capture_output=True, check=True, encoding="utf-8"
    ).stdout


def dtypes(spec):
    left, names = set(spec.dtypes), []
    for name, family in {"floats": FLOATS, "integers": INTEGERS}.items():
        if family <= left:
            left, names = left - family, [*names, name]
    return ", ".join(names + [dtype.full_name for dtype in spec.dtypes if dtype in left])


def call(spec):
    text = re.sub(r"(\*, )?out=None(?=\))|out=None, |math='\w+'", "", str(spec.signature))
    return re.sub(r"(, \*)?(, )?\)", ")", text).replace("0.16666666666666666", "1/6")


def table():
    rows, alike = [], {}
    for spec in CATALOGUE.values():
        if spec.arrangement is ELEMENTWISE:
            alike.setdefault((call(spec), dtypes(spec)), []).append(spec.name)
        else:
            note = " Takes `math`." * spec.has_math
            rows.append((f"`{spec.name}{call(spec)}`", dtypes(spec), spec.summary + note))
    for (listed, taken), names in alike.items():
        spelled = ", ".join(f"`{name}`" for name in [*names[:-1], names[-1] + listed])
        rows.append((spelled, taken, "Element by element, with broadcasting."))
    lines = ["| operator | dtypes | computes |", "|---|---|---|"]
    return "\n".join(lines + [f"| {' | '.join(row)} |" for row in rows]) + "\n"


def files():
    """The contents that each file should have."""
    manual = re.sub(r"\| operator \|.*\n(\|.*\n)*", lambda _: table(), MANUAL.read_text("utf-8"))
    return {STUB: stub(), MANUAL: manual}


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text, "utf-8")
