"""The `onnx.backend` interface, which ONNX's own test runner drives."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import Backend, BackendRep, namedtupledict

from opweld.errors import Error, Unsupported
from opweld.model import Model, load

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class _Prepared(BackendRep):
    def __init__(self, model: Model) -> None:
        self._model = model

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` are by name, in the model's order, or the only one by itself."""
        if not isinstance(inputs, Mapping):
            names = [info.name for info in self._model.inputs]
            inputs = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(inputs) != len(names):
                raise Error(f"the model takes {len(names)} inputs, not {len(inputs)}")
            inputs = dict(zip(names, inputs, strict=True))
        outputs = self._model.run(inputs)
        names = [info.name for info in self._model.outputs]
        return namedtupledict("Outputs", names)(*(outputs[name] for name in names))


class _Backend(Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        if not cls.supports_device(device):
            raise Unsupported(f"ONNX models run on the CPU, not on {device}")
        return _Prepared(load(model.SerializeToString(), kwargs.get("threads")))

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            cls.prepare(model, device, **kwargs)
        except Unsupported:
            return False
        return True

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        if not isinstance(inputs, Mapping):
            inputs = dict(zip(filter(None, node.input), inputs, strict=True))
        declared = [
            onnx.helper.make_tensor_value_info(
                name, onnx.helper.np_dtype_to_tensor_dtype(np.asarray(x).dtype), np.shape(x)
            )
            for name, x in inputs.items()
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        version = kwargs.get("opset_version", onnx.defs.onnx_opset_version())
        model = onnx.helper.make_model(
            onnx.helper.make_graph([node], "node", declared, outputs),
            opset_imports=[onnx.helper.make_opsetid("", version)],
        )
        return cls.run_model(model, inputs, device)


is_compatible, prepare, supports_device = (
    _Backend.is_compatible,
    _Backend.prepare,
    _Backend.supports_device,
)
run_model, run_node = _Backend.run_model, _Backend.run_node
