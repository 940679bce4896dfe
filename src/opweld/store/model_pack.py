"""Model packs: read-only folders that hold a model's own files, and its programs for some targets.

The manifest and those files are the stored format, which every later release must read. Programs
serve only the compiler that built them; any other compiles the files anew.
"""

from __future__ import annotations

import hashlib
import json
import os
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from opweld.dsl.target import Target, host
from opweld.errors import Error, Status
from opweld.runtime.facts import Facts, Fault
from opweld.runtime.image import Image
from opweld.store import cache, reads

MANIFEST, VERSION = "opweld-pack.json", 1
_SYSTEMS = ("apple", "linux", "windows")


class Built(NamedTuple):
    """A target, by the name that it was asked for and what its code needs."""

    name: str
    triple: str
    features: tuple[str, ...]

    @staticmethod
    def of(name: str, target: Target) -> Built:
        return Built(name, target.triple, tuple(sorted(target.needs)))

    def misfit(self, machine: Target) -> str:
        """Why it cannot run there, if it cannot."""
        if _platform(self.triple) != _platform(machine.triple):
            return f"{self.name} is for {self.triple}"
        lacking = sorted({*self.features} - machine.needs - {"neon"})  # which LLVM may not report
        return f"{self.name} needs {', '.join(lacking[:4])}" if lacking else ""


def _platform(triple: str) -> tuple[str, ...]:
    cpu, *rest = triple.replace("arm64", "aarch64").split("-")
    return cpu, *(part for part in rest if part in _SYSTEMS)


def _checksum(fields: object) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def sha256_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None


def source_folder(files: dict[str, str]) -> str:
    """Named by its contents, so that a new pack can be written beside the one that it replaces."""
    return f"source-{_checksum(files)[:16]}"


class Pack(NamedTuple):
    folder: Path
    model: str  # which of the files is the model
    files: dict[str, str]  # the SHA-256 of each, by its name in the source folder
    compiler: str
    targets: tuple[Built, ...]
    variants: tuple[Facts, ...]  # each target has a program for each

    @property
    def source(self) -> Path:
        return self.folder / source_folder(self.files) / self.model

    @property
    def programs(self) -> list[Path]:
        return [self.place_of(each, facts) for each in self.targets for facts in self.variants]

    @property
    def parts(self) -> list[Path]:
        """Every file of the pack."""
        folder = self.source.parent
        return [self.folder / MANIFEST, *(folder / name for name in self.files), *self.programs]

    def checked(self) -> Path:
        """The pack's source, unless that is damaged."""
        source = self.source
        for name, sha256 in self.files.items():
            if sha256_of(source.parent / name) != sha256:
                raise Error(f"the pack {self.folder} is damaged: {name} is not as it was written")
        return source

    def place_of(self, target: Built, facts: Facts) -> Path:
        key = _checksum([self.files, self.compiler, target, _to_json(facts)])
        return self.folder / f"{target.name}-{key[:16]}.image"

    def image(self, facts: Facts) -> Image | None:
        """That of the most specific target that can run here. Without one, it warns."""
        fitting = [target for target in self.targets if not target.misfit(host())]
        if self.compiler != cache.compiler_identity():
            reason = "another version of opweld or LLVM built it"
        elif not fitting:
            reason = "no target fits: " + "; ".join(each.misfit(host()) for each in self.targets)
        elif facts not in self.variants:
            reason = "it lacks the variant for these inputs"
        else:
            target = max(fitting, key=lambda each: len(each.features))
            path = self.place_of(target, self.variants[self.variants.index(facts)])
            try:
                with path.open("rb") as file:
                    if image := Image.read(file, os.fstat(file.fileno()).st_size, path.stem):
                        return image
                reason = f"{path.name} is damaged"
            except OSError as error:
                reason = f"{path.name} cannot be read: {error.strerror}"
        remedy = "`opweld compile` can bring it up to date"
        warnings.warn(f"not using the code in {self.folder}, as {reason}; {remedy}", stacklevel=1)
        return None

    def manifest(self) -> bytes:
        fields = {
            "version": VERSION,
            "model": self.model,
            "files": self.files,
            "compiler": self.compiler,
            "targets": [target._asdict() for target in self.targets],
            "variants": list(map(_to_json, self.variants)),
        }
        return json.dumps(fields | {"checksum": _checksum(fields)}, indent=1).encode() + b"\n"


def pack_at(path: object) -> Pack | None:
    """The pack, if this is the path of one."""
    if not isinstance(path, str | os.PathLike):
        return None
    manifest = Path(path).absolute() / MANIFEST
    if not os.path.lexists(manifest):
        return None
    try:
        fields = json.loads(manifest.read_bytes())
        if (version := fields["version"]) > VERSION:
            raise Error(f"{manifest} has version {version}, and this opweld reads up to {VERSION}")
        if fields.pop("checksum") != _checksum(fields):
            raise ValueError("its contents do not match its checksum")
        pack = Pack(
            manifest.parent,
            fields["model"],
            fields["files"],
            fields["compiler"],
            tuple(Built(t["name"], t["triple"], tuple(t["features"])) for t in fields["targets"]),
            tuple(map(_from_json, fields["variants"])),
        )
        reads.note(*pack.parts)
        return pack
    except OSError as error:
        raise Error(f"cannot read {manifest}: {error.strerror}") from None
    except KeyError as error:
        raise Error(f"the manifest {manifest} is damaged: it lacks the field {error}") from None
    except (RecursionError, TypeError, ValueError) as error:
        raise Error(f"the manifest {manifest} is damaged: {error}") from None


def _to_json(facts: Facts) -> dict[str, Any]:
    return {
        "overridden": facts.overridden,
        "ranks": facts.ranks,
        "distinct_sizes": facts.distinct_sizes,
        "answers": [x._asdict() if isinstance(x, Fault) else x for x in facts.answers],
        **({"zero_sizes": True} if facts.zero_sizes else {}),  # images are named after these fields
    }


def _from_json(fields: dict[str, Any]) -> Facts:
    ranks = fields["ranks"]
    return Facts(
        tuple(fields["overridden"]),
        None if ranks is None else tuple((name, tuple(each)) for name, each in ranks),
        fields["distinct_sizes"],
        tuple(
            Fault(x["message"], Status(x["status"])) if isinstance(x, dict) else tuple(x)
            for x in fields["answers"]
        ),
        bool(fields.get("zero_sizes")),
    )
