"""The files beside a model."""

import os
import re
from pathlib import Path, PureWindowsPath

from opweld.errors import Error
from opweld.formats.contents import refuse_stand_in
from opweld.store import reads


def beside(folder: Path, name: str) -> Path:
    """A path inside the folder. Only the name is checked, since the file may not exist yet."""
    if PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts or "\0" in name:
        raise Error(f'"{name}" is outside the model\'s folder')
    return folder / name


def data_file(model: Path, name: str) -> Path:
    """A file that a model names, once it is known to be the model's to read, and to hold data.

    Caches such as the Hub's keep files as links: to others beside the model's real file, or to ones
    that are named by a hash of their content. It may raise `OSError`.
    """
    path = beside(model.parent, name)
    real, homes = _real(path), (_real(model.parent), _real(model).parent)
    if not (any(map(real.is_relative_to, homes)) or re.search("[0-9a-f]{30}", real.name)):
        raise Error(f'"{name}" is a link to {real}, which is outside the model\'s folder')
    refuse_stand_in(path, name)
    reads.note(path)
    return path


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # `resolve` raises RuntimeError for links in a cycle
