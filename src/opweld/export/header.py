"""The header's text. Names from the model are reduced to letters, digits and underscores."""

import ctypes
import os
import re
import textwrap
from collections.abc import Iterable, Sequence
from importlib.resources import files

import opweld
from opweld.errors import Error, Status
from opweld.export.functions import Function
from opweld.export.tensors import MOST_AXES

_KEYWORDS = """alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t
    char16_t char32_t class co_await co_return co_yield compl concept const const_cast consteval
    constexpr constinit continue decltype default delete do double dynamic_cast else enum explicit
    export extern false float for friend goto if inline int long main mutable namespace new noexcept
    not not_eq nullptr operator or or_eq private protected public register reinterpret_cast requires
    restrict return short signed sizeof static static_assert static_cast struct switch template this
    thread_local throw true try typedef typeid typename typeof union unsigned using virtual void
    volatile wchar_t while xor xor_eq"""


def check_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,99}", name):
        raise Error(f"the name must be a letter and then letters, digits or _, not {name!r}")
    if name in _KEYWORDS.split() or re.match(r"(?i:opweld)|k?DL[A-Z]|u?int\w+_t$", name):
        raise Error(f"C, C++ or the header already has a use for the name {name}")
    if name.islower() and hasattr(ctypes.CDLL("ucrtbase" if os.name == "nt" else None), name):
        raise Error(f"{name} is the name of one of the C library's functions")


def sanitised(name: object) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "_", str(name)).strip("_")[:60]


def camel_case(name: str) -> str:
    joined = "".join(word[:1].upper() + word[1:] for word in sanitised(name).split("_"))
    return joined if joined[:1].isalpha() else f"Model{joined}"


def identifiers(prefix: str, names: Iterable[str]) -> list[str]:
    """Unique C identifiers. The prefix avoids clashes with keywords and macros."""
    found: dict[str, None] = {}
    for name in names:
        wanted = candidate = f"{prefix}_{sanitised(name)}".rstrip("_")
        serial = 1
        while candidate in found:
            serial += 1
            candidate = f"{wanted}_{serial}"
        found[candidate] = None
    return list(found)


def text(name: str, target: str, functions: Sequence[Function]) -> str:
    template = files(__package__).joinpath("template.h").read_text("ascii")
    declarations = (
        f"{_comment(each.summary.format(name))}\n{each.declaration(name)}" for each in functions
    )
    fields = {
        "NAME": name,
        "VERSION": opweld.__version__,
        "TARGET": target,
        "MOST_AXES": str(MOST_AXES),
        "STATUSES": ",\n".join(f"    OPWELD_{each.name} = {each.value}" for each in Status),
        "DECLARATIONS": "\n\n".join(declarations),
    }
    return re.sub(r"@(\w+)@", lambda found: fields[found[1]], template)


def _comment(words: str) -> str:
    return textwrap.fill(words, 97, initial_indent="/* ", subsequent_indent=" * ") + " */"
