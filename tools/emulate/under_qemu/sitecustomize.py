"""Python runs this as it starts under qemu, so that a forked child can have threads.

qemu 7.2 stops other threads to fork, and the child goes on as if they were stopped. When its buffer
of translated code is full, it then clears it under a running thread. A second fork ends that state.
"""

import ctypes
import os

_C = ctypes.PyDLL(None)  # its fork runs none of Python's handlers


def _fork_again() -> None:
    if not (child := _C.fork()):
        _C._exit(0)
    os.waitpid(child, 0)


os.register_at_fork(after_in_child=_fork_again)
