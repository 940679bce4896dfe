"""Named words in memory, which a kernel fills in and a shared routine works from."""

from __future__ import annotations

from typing import Self

from opweld.dsl.memory import Ptr, stack
from opweld.dsl.values import Int, Val
from opweld.dtypes import i64


class Word:
    """A field of a `Record`. Reading it emits a load, and assigning to it a store."""

    def __set_name__(self, owner: type[Record], name: str) -> None:
        self.place = [key for key, each in vars(owner).items() if isinstance(each, Word)].index(
            name
        )

    def __get__(self, record: Record, owner: object) -> Val:
        return record.words[self.place]

    def __set__(self, record: Record, value: Int) -> None:
        record.words[self.place] = value


class Record:
    def __init__(self, words: Ptr) -> None:
        self.words = words

    @classmethod
    def size_in_words(cls) -> int:
        return sum(isinstance(each, Word) for each in vars(cls).values())

    @classmethod
    def on_stack(cls, **values: Int) -> Self:
        return cls(stack(i64, cls.size_in_words())).filled(**values)

    def pointer_to(self, name: str) -> Ptr:
        field: Word = vars(type(self))[name]
        return self.words + field.place

    def filled(self, **values: Int) -> Self:
        for name, value in values.items():
            assert name in vars(type(self)), name
            setattr(self, name, value)
        return self
