"""The `onnx.backend` interface, which ONNX's own test runner drives."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import Backend, BackendRep, namedtupledict

from opweld.errors import Error, Unsupported
from opweld.model import Model, load

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


def _named(names: Sequence[str], inputs: Any, taker: str) -> dict[str, Any]:
    inputs = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(inputs) != len(names):
        raise Error(f"the {taker} takes {len(names)} inputs, not {len(inputs)}")
    return dict(zip(names, inputs, strict=True))


def _type_of(given: Any, all_given: Iterable[Any]) -> onnx.TypeProto:
    """A list of arrays is a sequence, and None an empty optional.

    Where there is no array to tell the dtype, it is that of the node's first tensor, or float32.
    """
    helper = onnx.helper
    is_sequence = isinstance(given, list) and all(isinstance(x, np.ndarray) for x in given)
    if given is not None and not is_sequence:
        element = helper.np_dtype_to_tensor_dtype(np.asarray(given).dtype)
        return helper.make_tensor_type_proto(element, np.shape(given))
    dtypes = (x.dtype for x in (*(given or ()), *all_given) if isinstance(x, np.ndarray))
    element = helper.np_dtype_to_tensor_dtype(next(dtypes, np.dtype(np.float32)))
    contain = helper.make_sequence_type_proto if is_sequence else helper.make_optional_type_proto
    return contain(helper.make_tensor_type_proto(element, None))


class _Prepared(BackendRep):
    def __init__(self, model: Model) -> None:
        self._model = model

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` are by name, in the model's order, or the only one by itself."""
        if not isinstance(inputs, Mapping):
            inputs = _named([info.name for info in self._model.inputs], inputs, "model")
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
            inputs = _named(list(filter(None, node.input)), inputs, "node")
        declared = [
            onnx.helper.make_value_info(name, _type_of(x, inputs.values()))
            for name, x in inputs.items()
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        version = kwargs.get("opset_version", onnx.defs.onnx_opset_version())
        model = onnx.helper.make_model(
            onnx.helper.make_graph([node], "node", declared, outputs),
            opset_imports=[onnx.helper.make_opsetid("", version)],
        )
        return cls.run_model(model, inputs, device, **kwargs)


is_compatible = _Backend.is_compatible
prepare = _Backend.prepare
supports_device = _Backend.supports_device
run_model, run_node = _Backend.run_model, _Backend.run_node
