"""Errors in C: a call returns a status, and its thread keeps the message until the next error."""

from opweld.dsl.control import leave, repeat_while, when
from opweld.dsl.memory import Ptr, stack, text, variable
from opweld.dsl.routine import BYTES, WORDS, routine
from opweld.dsl.values import Int, Val, Var
from opweld.dtypes import i64
from opweld.errors import Status
from opweld.export.functions import TEXT, Function
from opweld.runtime import abi
from opweld.runtime.native.library import describe

ERROR_BYTES = 2048
NUMBER, DTYPE = abi.NUMBER_MARK, abi.DTYPE_MARK


def last_error() -> Ptr:
    return variable("opweld_last_failure", ERROR_BYTES, per_thread=True)


@routine(BYTES, WORDS)
def set_last_error(prefix: Ptr, frame: Ptr) -> None:
    kept, length = last_error(), Var(0)
    with repeat_while(lambda: (prefix[length] != 0) & (length < ERROR_BYTES // 2)):
        kept[length] = prefix[length]
        length.set(length + 1)
    describe(frame, kept + length, ERROR_BYTES - length)


def fail(status: Status, message: str, *details: Int, prefix: Ptr | None = None) -> None:
    """Return `status` from the routine. `details` fill the message's NUMBER and DTYPE marks."""
    frame = stack(i64, abi.HEADER_WORDS)
    frame[abi.Word.MESSAGE] = text(message).address
    for i, detail in enumerate(details):
        frame[abi.Word.DETAILS + i] = detail
    set_last_error(prefix or text(""), frame)
    leave(status)


def require(holds: Val, message: str, *details: Int, prefix: Ptr | None = None) -> None:
    with when(~holds):
        fail(Status.INVALID_ARGUMENT, message, *details, prefix=prefix)


def require_non_null(pointer: Ptr, name: str | Ptr) -> None:
    with when(pointer.address == 0):
        prefix = text(name) if isinstance(name, str) else name
        fail(Status.MISSING_ARGUMENT, " is missing", prefix=prefix)


def require_memory(address: Val) -> Ptr:
    with when(address == 0):
        fail(Status.RUNTIME_FAULT, "there is not enough memory")
    return Ptr.at(address, i64)


def check_status(status: Val, frame: Ptr | None = None) -> None:
    """Return early if a call failed. For a compiled program, `frame` holds the message."""
    with when(status != 0):
        if frame:
            set_last_error(text(""), frame)
        leave(status)


GET_LAST_ERROR = Function(
    "GetLastError",
    "Why the last call that failed on this thread did so.",
    [],
    lambda: leave(last_error().address),
    TEXT,
)
