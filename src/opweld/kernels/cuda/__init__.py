"""The CUDA kernels' declarations. The kernels need Triton, so they are imported on first use."""

import pkgutil
from typing import Any

from opweld import opset
from opweld.dtypes import COMPLEX, FLOATS, i32, i64
from opweld.ir import Definition
from opweld.kernels.core.declaration import Device
from opweld.kernels.core.registry import ANY_DTYPE, Form, Takes, kernel


def _declare(definition: Definition[...], module: str, **accepted: Any) -> None:
    @kernel(definition, Form.LAUNCHES, device=Device.CUDA, **accepted)
    def emit(*arguments: Any, **attributes: Any) -> None:
        pkgutil.resolve_name(f"{__name__}.{module}:{definition.name}")(*arguments, **attributes)


_MATRIX, _VECTOR = Takes(shape=(-1, -1)), Takes(shape=(-1,))
_declare(opset.mv, "sums", dtypes=FLOATS | COMPLEX, inputs=[_MATRIX, _VECTOR], output=_VECTOR)
_declare(opset.bias_add_grad, "sums", dtypes=FLOATS | {i32, i64})
_declare(opset.cdist, "distances", dtypes=FLOATS)
_declare(opset.cdist_backward, "distances", dtypes=FLOATS, inputs=[ANY_DTYPE])
_declare(opset.matmul, "matmul", dtypes=FLOATS)
