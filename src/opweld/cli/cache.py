"""`opweld cache`: what the disk cache holds, and emptying it."""

from collections import Counter

import typer

from opweld.errors import Error
from opweld.store import cache_folder

app = typer.Typer(help="Inspect and clear the cache.")


def format_size(size: int) -> str:
    scale, unit = (1e9, "GB") if size >= 1e9 else (1e6, "MB") if size >= 1e6 else (1e3, "kB")
    return f"{size / scale:.1f} {unit}"


@app.callback(invoke_without_command=True)
def default(context: typer.Context) -> None:
    if not context.invoked_subcommand:
        info()


@app.command()
def info() -> None:
    """Say where the cache is, and how full."""
    folder, files, limit = cache_folder.location(), list(cache_folder.files()), cache_folder.limit()
    if folder == cache_folder.NOWHERE:
        print("there is no cache: set OPWELD_CACHE_DIR to a folder that you can write to")
        return
    kinds = Counter(file.path.suffix for file in files)
    print(f"folder:    {folder}")
    print(f"programs:  {kinds['.image']} of models, {kinds['.bin']} of operators")
    print(f"size:      {format_size(sum(file.size for file in files))} of {format_size(limit)}")


@app.command()
def clear() -> None:
    """Delete all that is cached. Running programs are not disturbed."""
    files = list(cache_folder.files())
    for file in files:
        try:
            file.path.unlink(missing_ok=True)
        except OSError as error:
            raise Error(f"cannot delete {file.path}: {error.strerror}") from None
    print(f"freed {format_size(sum(file.size for file in files))}")
