"""The errors that opweld raises on purpose."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum


class Status(IntEnum):
    """Why a call failed. Native code returns the same numbers."""

    OK = 0
    MISSING_ARGUMENT = 1
    INVALID_ARGUMENT = 2
    NO_KERNEL = 3
    WORKSPACE_TOO_SMALL = 4
    RUNTIME_FAULT = 5
    INTERNAL = 6


class Error(Exception):
    """A failure with a cause that the message names and `status` classifies."""

    def __init__(self, message: str, status: Status = Status.INVALID_ARGUMENT) -> None:
        super().__init__(message)
        self.status = status


class Unsupported(Error):
    """The model is well formed, but needs something that opweld lacks."""

    def __init__(self, message: str) -> None:
        super().__init__(message, Status.NO_KERNEL)


class NotAModel(Error):
    """The file is not of the format that it was taken for."""


@contextmanager
def reading_file(file: object) -> Iterator[None]:
    """Turns an `OSError` into an `Error` that names the file."""
    try:
        yield
    except OSError as error:
        raise Error(f"cannot read {file!s}: {error.strerror}") from None


def how_to_install(extra: str) -> str:
    """opweld is on no package index, so its name there would be a stranger's package."""
    return f"run `pip install '.[{extra}]'` in your clone of opweld"
