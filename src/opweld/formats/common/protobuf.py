"""Protobuf messages from a short description of the fields that a reader needs."""

from collections.abc import Mapping
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory


def message_classes(schema: Mapping[str, str]) -> Any:
    """A class for each message, by name. A field is name:type:number; * marks a repeated type."""
    file = descriptor_pb2.FileDescriptorProto(name="schema.proto")
    for message, fields in schema.items():
        described = file.message_type.add(name=message)
        for name, spelt, number in (field.split(":") for field in fields.split()):
            field, type = described.field.add(name=name, number=int(number)), spelt.rstrip("*")
            field.label = field.LABEL_OPTIONAL if type == spelt else field.LABEL_REPEATED
            if type in schema:
                field.type, field.type_name = field.TYPE_MESSAGE, type
            else:
                field.type = getattr(field, f"TYPE_{type.upper()}")
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())
