"""Manifests: the JSON beside each compiled kernel. `manifest.schema.json` is their schema."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opweld.errors import Error
from opweld.kernels.declaration import Declaration, Port
from opweld.ops.graph import Graph, to_json

VERSION = 2
SCHEMA = Path(__file__).with_name("manifest.schema.json")


def digest(data: object) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()


def _port(port: Port) -> dict[str, Any]:
    return {
        "name": port.name,
        "dtype": port.dtype.full_name if port.dtype else None,
        "format": str(port.format),
        "paramType": port.param_type,
        "shape": list(port.shape),
    } | ({"format_match_mode": "FormatAgnostic"} if port.agnostic else {})


def declared(declaration: Declaration) -> dict[str, Any]:
    return {
        "device": str(declaration.device),
        "inputs": list(map(_port, declaration.inputs)),
        "outputs": [_port(declaration.output)],
        "attrs": [
            {"name": name, "dtype": type, "value": to_json(value)}
            for name, type, value in declaration.attributes
        ],
    }


@dataclass(frozen=True)
class Manifest:
    graph: Graph
    interface: dict[str, Any]  # as `declared` gives it
    compiler: str
    triple: str
    features: frozenset[str]
    sha256: str  # of the binary, which has the manifest's name with the suffix ".bin"

    def text(self) -> str:
        target = {"triple": self.triple, "features": sorted(self.features)}
        binary = {"sha256": self.sha256, "compiler": self.compiler, "target": target}
        data = {"version": VERSION, "operator": self.graph.operator, **self.interface}
        data |= {"graph": self.graph.to_json(), "binary": binary}
        return json.dumps(data | {"checksum": digest(data)}, indent=1) + "\n"

    @staticmethod
    def read(path: Path) -> Manifest:
        try:
            data = json.loads(path.read_bytes())
            version = data["version"]
            if isinstance(version, int) and version > VERSION:
                raise Error(f"{path} has version {version}, and this opweld reads up to {VERSION}")
            graph, binary = Graph.from_json(data["graph"]), data["binary"]
            interface = {"device": "cpu" if version == 1 else data["device"]}
            interface |= {name: data[name] for name in ("inputs", "outputs", "attrs")}
            if data.pop("checksum") != digest(data):
                raise ValueError("its contents do not match its checksum")
            triple, features = binary["target"]["triple"], frozenset(binary["target"]["features"])
            return Manifest(
                graph, interface, binary["compiler"], triple, features, binary["sha256"]
            )
        except OSError as error:
            raise Error(f"cannot read {path}: {error.strerror}") from None
        except KeyError as error:
            raise Error(f"the manifest {path} is damaged: it lacks the field {error}") from None
        except (AttributeError, RecursionError, TypeError, ValueError) as error:
            raise Error(f"the manifest {path} is damaged: {error}") from None
