"""The files beside a model, and writing a model without risking the one that it replaces."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath

from opweld.errors import Error


def beside(folder: Path, name: str) -> Path:
    """Judged by its spelling, not by resolving it: a Hub cache holds these files as symlinks."""
    if PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts or "\0" in name:
        raise Error(f'"{name}" is outside the model\'s folder')
    return folder / name


@contextmanager
def replacing(*paths: Path) -> Iterator[list[Path]]:
    """Drafts to write. Those that exist afterwards take the places of `paths`, if all went well."""
    drafts = [path.with_name(f".{uuid.uuid4().hex}.partial") for path in paths]
    try:
        yield drafts
        for draft, path in zip(drafts, paths, strict=True):
            if draft.exists():
                draft.replace(path)
    except OSError as error:
        raise Error(f"cannot write {paths[-1]}: {error.strerror}") from None
    finally:
        for draft in filter(Path.exists, drafts):
            draft.unlink()
