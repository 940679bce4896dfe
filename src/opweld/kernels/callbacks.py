"""The native side of `callback`. The Python side is `runtime.callbacks`."""

from opweld.dsl.memory import stack
from opweld.dsl.routine import WORDS, Routine
from opweld.dsl.values import Int
from opweld.dsl.view import View
from opweld.dtypes import i64
from opweld.kernels.core.formats import Format
from opweld.kernels.core.group import Epilogue
from opweld.kernels.core.registry import ANY_DTYPE, Form, Takes, kernel
from opweld.kernels.core.task import current_task, fault_if
from opweld.opset.callbacks import PythonFunction, callback
from opweld.runtime import abi

_TRAMPOLINE = Routine("trampoline", [i64, WORDS, WORDS])


@kernel(callback, Form.WHOLE, inputs=[ANY_DTYPE], output=Takes(Format.ND))
def call_python(out: Epilogue, *operands: View, function: PythonFunction, **_: object) -> None:
    """It never calls `share`, so it runs once, on the caller's thread."""
    words: list[Int] = [len(operands) + 1]
    for x in (*operands, out.view):
        strides = (stride * x.dtype.bytes for stride in x.strides)
        words += [x.origin.address, x.dtype.code, x.rank, *x.shape, *strides]
    record = stack(i64, len(words))
    for i, word in enumerate(words):
        record[i] = word
    frame = current_task().frame
    _TRAMPOLINE.call_at(frame[abi.Word.CALLBACK], id(function), record, frame)
    fault_if(record[0] != 0, f"the Python function of {function.name} failed")
