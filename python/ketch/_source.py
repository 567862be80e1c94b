"""Where a session's model came from, kept for saving and pickling."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ketch._errors import FileError, InvalidInputError, UnavailableError


class Source:
    def __init__(self, model: str | bytes | os.PathLike[str]) -> None:
        self.model: bytes | Path
        if isinstance(model, bytes | bytearray | memoryview):
            self.model = bytes(model)
        else:
            self.model = (
                download(model) if isinstance(model, str) and model.startswith("hf:") else Path(model).absolute()
            )
        self.stamp = self.current_stamp()

    def current_stamp(self) -> tuple[int, int] | None:
        if isinstance(self.model, bytes) or not os.path.isfile(self.model):  # noqa: PTH113 (it never raises)
            return None
        status = self.model.stat()
        return status.st_size, status.st_mtime_ns

    @contextmanager
    def file(self) -> Iterator[Path]:
        if isinstance(self.model, Path):
            if self.current_stamp() != self.stamp:
                raise FileError(f"{self.model} has changed or gone since the session opened it")
            yield self.model
            return
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "model"
            path.write_bytes(self.model)
            yield path


def download(name: str) -> Path:
    """Fetches hf:OWNER/REPO/PATH into the hub's cache, with the external data that lies beside it."""
    parts = name.removeprefix("hf:").split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise InvalidInputError(f"{name!r} is not of the form hf:OWNER/REPO/PATH")
    try:
        import huggingface_hub
    except ImportError as error:
        raise UnavailableError(f"{name!r} needs the package huggingface_hub: install ketch[hub]") from error
    repository, file = "/".join(parts[:2]), parts[2]
    try:
        folder = huggingface_hub.snapshot_download(repository, allow_patterns=[file, f"{file}_data*", f"{file}.data"])
    except Exception as error:
        raise FileError(f"cannot download {name!r}: {error}") from error
    if not (Path(folder) / file).is_file():
        raise FileError(f"{repository} has no file {file!r}")
    return Path(folder) / file
