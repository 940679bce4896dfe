"""The routines that every program shares: status text, freeing results, the pool and streams."""

from opweld.dsl.control import repeat_while, when
from opweld.dsl.memory import Ptr, text
from opweld.dsl.routine import BYTES, WORDS, routine
from opweld.dsl.values import Number, Val, Var
from opweld.dtypes import DType, i64, u8, u64
from opweld.runtime import abi
from opweld.runtime.native import cores, queue, system
from opweld.runtime.native.gil_handoff import run_with_handoff
from opweld.runtime.native.pool import parallel


@routine(WORDS, BYTES, i64, optimise=False)
def describe(frame: Ptr, out: Ptr, capacity: Val) -> None:
    """Write the last failure's template, with its details in place of the marks."""
    template = Ptr.at(frame[abi.Word.MESSAGE])
    read, written, detail = Var(0), Var(0), Var(abi.Word.DETAILS)

    def put(character: Number) -> None:
        with when(written < capacity - 1):
            out[written] = character
            written.set(written + 1)

    def next_detail() -> Val:
        detail.set(detail + 1)
        return frame[detail - 1]

    with repeat_while(lambda: template[read] != 0):
        character = template[read]
        read.set(read + 1)
        with when(character > ord(abi.DTYPE_MARK)):
            put(character)
        with when(character == ord(abi.NUMBER_MARK)):
            number = next_detail()
            with when(number < 0):
                put(ord("-"))
            magnitude = abs(number).to(u64)
            place = Var(magnitude * 0 + 1)
            with repeat_while(lambda: magnitude // place >= 10):
                place.set(place * 10)
            with repeat_while(lambda: place > 0):
                put((magnitude // place % 10).to(u8) + ord("0"))
                place.set(place // 10)
        with when(character == ord(abi.DTYPE_MARK)):
            by_code = {dtype.code: dtype.full_name for dtype in DType}
            names = text("".join(by_code.get(code, "").ljust(16) for code in range(32)))
            letter = Var(next_detail() % 32 * 16)
            with repeat_while(lambda: names[letter] != ord(" ")):
                put(names[letter])
                letter.set(letter + 1)
    out[written] = 0


@routine(i64, optimise=False)
def release(address: Val) -> None:
    """Free an output that the program allocated."""
    system.free(address)


_STREAMS = (queue.submit, queue.serve, queue.progress, queue.follow)
ROUTINES = (parallel, run_with_handoff, describe, release, cores.default_threads, *_STREAMS)
