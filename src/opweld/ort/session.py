"""The inference session."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from opweld.dtypes import Array
from opweld.errors import Error
from opweld.model import load
from opweld.ort.options import GraphOptimizationLevel, SessionOptions
from opweld.runtime.image import TensorInfo

_CPU = "CPUExecutionProvider"
_ONNX_NAMES = {"float32": "float", "float64": "double"}


@dataclass
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]

    @classmethod
    def _of(cls, info: TensorInfo) -> Self:
        return cls(
            info.name, f"tensor({_ONNX_NAMES.get(info.dtype, info.dtype)})", list(info.shape)
        )


class InferenceSession:
    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Sequence[str | tuple[str, Mapping[str, Any]]] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        for provider in providers or ():
            name = provider if isinstance(provider, str) else provider[0]
            if name != _CPU:
                warnings.warn(f"opweld has no {name}, and runs on the CPU", stacklevel=2)
        options = sess_options or SessionOptions()
        optimise = int(options.graph_optimization_level) != GraphOptimizationLevel.ORT_DISABLE_ALL
        self._opweld = load(path_or_bytes, options.intra_op_num_threads or None, optimise=optimise)

    def get_inputs(self) -> list[NodeArg]:
        return list(map(NodeArg._of, self._opweld.inputs))

    def get_outputs(self) -> list[NodeArg]:
        return list(map(NodeArg._of, self._opweld.outputs))

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, object],
        run_options: object = None,
    ) -> list[Array]:
        """The named outputs in that order, or all of them."""
        outputs = self._opweld.run(input_feed)
        try:
            return [
                outputs[name] for name in output_names or (o.name for o in self._opweld.outputs)
            ]
        except KeyError as unknown:
            gives = ", ".join(f'"{name}"' for name in outputs)
            raise Error(
                f'there is no output "{unknown.args[0]}" (the model gives {gives})'
            ) from None
