"""Operators that are defined by a body of other operators: the standard's, and a model's own."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

from opweld.errors import Unsupported
from opweld.formats.onnx.messages import imported, pb
from opweld.formats.onnx.nodes import DEFAULT_DOMAIN, all_nodes
from opweld.ir import Invalid, check

if TYPE_CHECKING:
    from onnx.defs import OpSchema

_UNFIT = "its inputs and attributes do not fit the operator"


def default_opset(imports: Iterable[pb.OperatorSetIdProto]) -> int:
    return max((each.version for each in imports if each.domain in DEFAULT_DOMAIN), default=0)


@cache
def schema_at(op_type: str, domain: str, opset: int) -> OpSchema | None:
    definitions = imported("onnx.defs")
    try:
        schema: OpSchema = definitions.get_schema(op_type, opset, domain)
    except definitions.SchemaError:
        return None
    return schema


def _body_versions(schema: OpSchema) -> list[int]:
    return [*schema.function_opset_versions, *schema.context_dependent_function_opset_versions]  # type: ignore[attr-defined]


@cache
def _defining(op_type: str, domain: str, opset: int) -> OpSchema | None:
    """The schema of this opset, or else the next that has a body: later ones only add dtypes."""
    newest = imported("onnx.defs").onnx_opset_version()
    schemas = (schema_at(op_type, domain, v) for v in range(min(opset, newest), newest + 1))
    return next((schema for schema in schemas if schema and _body_versions(schema)), None)


def standard_schema(node: pb.NodeProto, opset: int) -> OpSchema | None:
    if node.domain in DEFAULT_DOMAIN:
        return _defining(node.op_type, "", max(opset, 1))
    return None if "training" in node.domain else _defining(node.op_type, node.domain, 1)


def _check_fit(schema: OpSchema, node: pb.NodeProto) -> None:
    """ONNX's builders of bodies are native code, which takes this for granted."""
    given = {each.name: each.type for each in node.attribute}
    for name in given.keys() - schema.attributes.keys():
        raise Unsupported(f"the attribute {name} is not supported")
    for name, wanted in schema.attributes.items():
        kind: Any = wanted.type
        fits = given[name] == int(kind) if name in given else not wanted.required
        check(fits, f"needs its attribute {name}, of type {kind.name}")
    inputs, outputs = len(node.input), len(node.output)
    check(schema.min_input <= inputs <= schema.max_input, f"{_UNFIT}: it has {inputs} inputs")
    check(schema.min_output <= outputs <= schema.max_output, f"cannot have {outputs} outputs")
    for name, formal in zip(node.input, schema.inputs, strict=False):
        is_optional = formal.option == schema.FormalParameterOption.Optional
        check(name or is_optional, f"the input {formal.name} is missing")


def standard_body(
    schema: OpSchema, node: pb.NodeProto, opset: int, types: Sequence[pb.TypeProto]
) -> pb.FunctionProto:
    """Some bodies depend on the node's attributes, and on the types of its inputs."""
    _check_fit(schema, node)
    versions = _body_versions(schema)
    version = max((v for v in versions if v <= opset), default=min(versions))
    if version in schema.function_opset_versions:  # type: ignore[attr-defined]
        text = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    else:
        unfit = imported("onnx.shape_inference").InferenceError
        try:
            text = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
                version, node.SerializeToString(), [each.SerializeToString() for each in types]
            )
        except (unfit, RuntimeError, ValueError) as error:
            raise Invalid(f"{_UNFIT}: {error}") from None
    function: pb.FunctionProto = pb.FunctionProto.FromString(text)
    if not function.node:
        raise Invalid(_UNFIT)
    for name, attribute in schema.attributes.items():
        if attribute.default_value.type:
            function.attribute_proto.append(attribute.default_value)
            function.attribute_proto[-1].name = name
    return function


def instantiated(function: pb.FunctionProto, call: pb.NodeProto) -> Sequence[pb.NodeProto]:
    """The function's nodes, with the call's attributes in place of the references to them."""
    given: Mapping[str, pb.AttributeProto] = {
        each.name: each for each in (*function.attribute_proto, *call.attribute)
    }
    body = pb.GraphProto(node=function.node)
    for node in list(all_nodes(body.node)):
        for place, attribute in reversed(list(enumerate(node.attribute))):
            name, reference = attribute.name, attribute.ref_attr_name
            if reference in given:
                attribute.CopyFrom(given[reference])
                attribute.name = name
            elif reference:
                del node.attribute[place]
    return list(body.node)
