"""onnxruntime's exceptions, which clients catch by name. Each is an `opweld.Error` too."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from opweld.errors import Error, NotAModel, Status, Unsupported


class Fail(Error):
    pass


class EPFail(Error):
    """Never raised, as there is no other provider to fail."""


class EngineError(Error):
    """Never raised."""


class InvalidArgument(Error):
    pass


class InvalidGraph(Error):
    pass


class InvalidProtobuf(Error):
    pass


class NoSuchFile(Error):
    pass


class RuntimeException(Error):
    pass


class NotImplemented(Unsupported):
    pass


class MissingInput(InvalidArgument, ValueError):
    """onnxruntime raises a ValueError for this."""


def for_a_run(error: Error) -> Error:
    kinds = {Status.MISSING_ARGUMENT: MissingInput, Status.INTERNAL: Fail, Status.NO_KERNEL: Fail}
    return kinds.get(error.status, InvalidArgument)(str(error), error.status)


@contextmanager
def while_loading(source: object) -> Iterator[None]:
    try:
        yield
    except Unsupported as error:
        raise NotImplemented(str(error)) from None  # noqa: F901
    except Error as error:
        is_lost = isinstance(source, str | os.PathLike) and not Path(source).exists()
        kind = InvalidProtobuf if isinstance(error, NotAModel) else InvalidGraph
        raise (NoSuchFile if is_lost else kind)(str(error), error.status) from None
