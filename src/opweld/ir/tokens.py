"""The lexer of the text form, and errors that point at a token."""

import json
import re
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from opweld.ir.requirements import Invalid

T = TypeVar("T")

_STRING = r'"(?:[^"\\\n]|\\.)*"'
_TOKEN = re.compile(
    rf"""(?:\s|//.*)*+(?:
        (?P<value>%(?:[\w.]+|{_STRING})(?:\#\d+)?)
      | (?P<float>\d+\.\d*(?:e[-+]?\d+)?|\d+e[-+]?\d+)
      | (?P<integer>\d{{1,20}}(?!\d))
      | (?P<word>[A-Za-z_][\w.]*)
      | (?P<string>{_STRING})
      | (?P<mark>->|[-+*=:,()\[\]{{}}<>@$?!])
      | (?P<end>\Z)
      | (?P<stray>.)
    )""",
    re.VERBOSE | re.ASCII,
)
_ENDING = re.compile(r"->\s*\([^)]*\)")  # of a module


class Token(NamedTuple):
    kind: str
    text: str
    start: int
    line: int


class Tokens:
    def __init__(self, text: str, file: str) -> None:
        self.source, self.file = text, file
        self._matches = _TOKEN.finditer(text)
        self.next = Token("", "", 0, 1)
        self.take()

    def error(self, message: str, at: Token | None = None) -> Invalid:
        at = at or self.next
        begin = self.source.rfind("\n", 0, at.start) + 1
        column, line = at.start - begin, self.source[begin:].partition("\n")[0].rstrip("\r")
        skipped = max(column - 60, 0)
        headline, newline, details = message.partition("\n")
        if "\n" not in self.source[self.next.start :].rstrip() and not _ENDING.search(self.source):
            headline += "; the file may be cut short"
        excerpt = f"\n    {line[skipped : skipped + 120]}\n    {' ' * (column - skipped)}^"
        return Invalid(f"{self.file}:{at.line}:{column + 1}: {headline}{excerpt}{newline}{details}")

    def unexpected(self, wanted: str) -> Invalid:
        found = "the end of the text" if self.next.kind == "end" else repr(self.next.text[:40])
        return self.error(f"expected {wanted}, found {found}")

    def take(self, kind: str = "", wanted: str = "") -> Token:
        token = self.next
        if kind and token.kind != kind:
            raise self.unexpected(wanted)
        if token.kind != "end":
            found = next(self._matches)
            name = str(found.lastgroup)
            line = token.line + self.source.count("\n", token.start, found.start(name))
            self.next = Token(name, found[name], found.start(name), line)
        return token

    def accept(self, text: str) -> bool:
        return self.next.text == text and bool(self.take())

    def expect(self, text: str) -> None:
        if not self.accept(text):
            raise self.unexpected(repr(text))

    def unquote(self, text: str, at: Token) -> str:
        try:
            return str(json.loads(text)) if text.startswith('"') else text
        except ValueError:
            raise self.error("this string has an invalid escape or character", at) from None

    def string(self) -> str:
        token = self.take("string", "a string")
        return self.unquote(token.text, token)

    def items(self, brackets: str, item: Callable[[], T]) -> list[T]:
        """A comma-separated list between the two characters."""
        self.expect(brackets[0])
        found: list[T] = []
        while not self.accept(brackets[1]):
            if found and not self.accept(","):
                raise self.unexpected(f"',' or {brackets[1]!r}")
            found.append(item())
        return found
