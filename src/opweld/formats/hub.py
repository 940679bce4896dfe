"""Models named `hf:owner/repository/file`. This is opweld's only use of the network."""

from pathlib import Path

from opweld.errors import Error, Unsupported
from opweld.formats.files import beside


def download(name: str) -> Path:
    """The model's file in the Hub's cache, with the external data that it names beside it."""
    owner, repository, file = (*name.split("/", 2), "", "")[:3]
    if not (owner and repository and file):
        raise Error(f'"hf:{name}" is not of the form hf:owner/repository/file')
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise Unsupported(
            f"reading hf:{name} needs huggingface_hub: pip install 'opweld[huggingface_hub]'"
        ) from None

    def fetch(inside: Path, revision: str | None = None) -> Path:
        try:
            return Path(
                hf_hub_download(f"{owner}/{repository}", inside.as_posix(), revision=revision)
            )
        except Exception as error:  # the Hub's client has many kinds, from several libraries
            reason = " ".join(str(error).split())
            raise Error(f"cannot download {inside} from {owner}/{repository}: {reason}") from None

    inside = beside(Path(), file)
    path = fetch(inside)
    if path.suffix.lower() == ".onnx":
        from opweld.formats.onnx.reader import external_files

        snapshot = path.parents[len(inside.parts) - 1].name  # so that all are of one commit
        for other in external_files(path):
            fetch(beside(inside.parent, other), snapshot)
    return path
