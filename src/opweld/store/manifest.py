"""Manifests: the versioned, checksummed JSON that says what a model pack or kernel pack holds."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from opweld.errors import Error, reading_file

T = TypeVar("T")


def checksum(fields: object) -> str:
    """A hash of the values and not the text, so that a manifest may be reformatted."""
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def encode(version: int, fields: dict[str, Any]) -> bytes:
    fields = {"version": version, **fields}
    return json.dumps(fields | {"checksum": checksum(fields)}, indent=1).encode() + b"\n"


def read(path: Path, newest: int, parse: Callable[[dict[str, Any]], T]) -> T:
    """Read a manifest of any version up to `newest`, and return `parse` of its fields."""
    try:
        with reading_file(path):
            fields = json.loads(path.read_bytes())
        if (version := fields["version"]) > newest:
            raise Error(f"{path} has version {version}, and this opweld reads up to {newest}")
        parsed = parse(fields)
        if fields.pop("checksum") != checksum(fields):
            raise ValueError("its contents do not match its checksum")
        return parsed
    except KeyError as error:
        raise Error(f"the manifest {path} is damaged: it lacks the field {error}") from None
    except (AttributeError, RecursionError, TypeError, ValueError) as error:
        raise Error(f"the manifest {path} is damaged: {error}") from None
