"""A graph's inputs and outputs: what the file declares, and the tensors that stand for them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from opweld import opset
from opweld.dtypes import DType, boolean, i64
from opweld.errors import Unsupported
from opweld.formats.common.usual_sizes import usual_sizes
from opweld.formats.onnx.containers import Item, Kind, Listed, Optional, Packed, pieces
from opweld.formats.onnx.messages import imported, pb
from opweld.formats.onnx.tensors import dtype_of
from opweld.ir import Malformed, Size, Symbol, TensorType, Value
from opweld.opset.indexing import filled
from opweld.runtime.image import UNKNOWN_DTYPE, Description, TensorInfo
from opweld.runtime.interop.containers import PRESENT, ROW, TABLE
from opweld.runtime.specialisation import Specialisation

_UNNAMED = ("", "?", "-1")


def declared(name: str, type: pb.TypeProto, *, lenient: bool = False) -> TensorInfo:
    """An output need not be annotated, so it is read `lenient`ly: its dtype may be unknown."""
    is_optional = type.HasField("optional_type")
    type = type.optional_type.elem_type if is_optional else type
    is_sequence = type.HasField("sequence_type")
    type = type.sequence_type.elem_type if is_sequence else type
    tensor = type.tensor_type
    try:
        if not type.HasField("tensor_type"):
            raise Unsupported("it is not a tensor, a sequence of them, or an optional")
        dtype = dtype_of(tensor.elem_type).full_name
    except Unsupported as error:
        if not lenient:
            raise Unsupported(f'input "{name}": {error}') from None
        dtype = UNKNOWN_DTYPE
    shape = (
        d.dim_value
        if d.HasField("dim_value") and d.dim_value >= 0
        else None
        if d.dim_param in _UNNAMED
        else d.dim_param
        for d in tensor.shape.dim
    )
    return TensorInfo(name, dtype, tuple(shape), tensor.HasField("shape"), is_sequence, is_optional)


def check_output(info: TensorInfo, item: Item) -> None:
    """Its declared shape is only a hint, but callers rely on the dtype."""
    content = item.content if isinstance(item, Optional) else item
    actual = replace(info, dtype=item.dtype.full_name, is_sequence=not isinstance(content, Value))
    wanted, found = type_name(info), type_name(actual)
    if info.dtype != UNKNOWN_DTYPE and found != wanted:
        raise Malformed(f'the output "{info.name}" is declared as {wanted}, but is {found}')


def type_name(info: TensorInfo) -> str:
    return f"a sequence of {info.dtype}" if info.is_sequence else info.dtype


def description_of(model: pb.ModelProto) -> Description:
    graph = model.graph
    defaults = {
        each.name for each in (*graph.initializer, *(s.values for s in graph.sparse_initializer))
    }
    inputs = [declared(info.name, info.type) for info in graph.input]
    metadata = {
        "producer_name": model.producer_name,
        "graph_name": graph.name,
        "domain": model.domain,
        "description": model.doc_string,
        "graph_description": graph.doc_string,
        "version": model.model_version,
        "custom_metadata_map": {each.key: each.value for each in model.metadata_props},
    }
    return Description(
        inputs=tuple(info for info in inputs if info.name not in defaults),
        outputs=tuple(declared(info.name, info.type, lenient=True) for info in graph.output),
        overridable=tuple(info for info in inputs if info.name in defaults),
        metadata=metadata,
        names_are_hints=True,
    )


def input_types(
    inputs: Sequence[TensorInfo], specialisation: Specialisation
) -> dict[str, TensorType]:
    """Sizes with one name are one symbol. Those with none, -1 or "?" are each their own."""
    usual: dict[object, int] = {}
    for info in inputs:
        for size, n in zip(
            info.shape, usual_sizes(DType.named(info.dtype), info.shape), strict=True
        ):
            usual[size] = min(n, usual.get(size, n))
    types: dict[str, TensorType] = {}
    for info in inputs:
        types |= _types_of(info, specialisation, usual)
    return types


def _types_of(
    info: TensorInfo, specialisation: Specialisation, usual: Mapping[object, int]
) -> dict[str, TensorType]:
    name, dtype, ranks = info.name, DType.named(info.dtype), dict(specialisation.ranks or ())
    if info.is_optional and name not in ranks:
        return {}
    if info.is_sequence:
        return {
            name: TensorType(dtype, (Symbol.fresh(),)),
            name + TABLE: TensorType(i64, (Symbol.fresh(), ROW)),
        }
    shape: list[Size] = []
    # An input with no axes declared, whether it is unranked or a scalar, has those of the call.
    sizes = info.shape or [None] * ranks.get(name, (0,))[0]
    for axis, (size, guess) in enumerate(zip(sizes, usual_sizes(dtype, sizes), strict=True)):
        hint = usual[size] if isinstance(size, str) else guess
        if size is None or (isinstance(size, str) and specialisation.distinct_sizes):
            shape.append(Symbol.fresh(f"{name}_{axis}", hint=hint))
        else:
            shape.append(Symbol(size, hint=hint) if isinstance(size, str) else size)
    return {name: TensorType(dtype, tuple(shape))}


def absent(info: TensorInfo) -> Optional:
    dtype = DType.named(info.dtype)
    shape = tuple(size if isinstance(size, int) else 0 for size in info.shape)
    content = Listed((), dtype) if info.is_sequence else filled(shape, 0, dtype)
    return Optional(opset.literal(False, boolean), content)


def input_item(
    info: TensorInfo, specialisation: Specialisation, tensors: Mapping[str, Value]
) -> Item:
    if info.name not in tensors:
        return absent(info)
    item: Item = tensors[info.name]
    if info.is_sequence:
        ranks = frozenset(dict(specialisation.ranks or ())[info.name])
        item = Packed(tensors[info.name], tensors[info.name + TABLE], ranks)
    return Optional.of(item) if info.is_optional else item


def output_tensors(name: str, item: Item) -> dict[str, Value]:
    kind = Kind.of(item)
    suffixes = ["", *[TABLE] * (kind.ranks is not None), *[PRESENT] * kind.is_optional]
    return {name + suffix: piece for suffix, piece in zip(suffixes, pieces(item), strict=True)}


def type_proto(item: Item | None) -> Any:
    helper = imported("onnx.helper")
    if isinstance(item, Optional):
        return helper.make_optional_type_proto(type_proto(item.content))
    if item is None:
        return pb.TypeProto()
    element = helper.np_dtype_to_tensor_dtype(item.dtype.numpy)
    if not isinstance(item, Value):
        return helper.make_sequence_type_proto(helper.make_tensor_type_proto(element, None))
    return helper.make_tensor_type_proto(
        element, [n if isinstance(n, int) else str(n) for n in item.shape]
    )
