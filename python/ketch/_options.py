"""A session's options, as the native module reads them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    target: str
    device: int | None
    arch: str | None
    precision: str | None
    tune: bool | None
    libraries: str | None
    streams: int | None
    spin: bool
    memory_limit: int | None
    shapes: Mapping[str, Sequence[int]]
    prepare: Sequence[Mapping[str, Sequence[int]]]
    timeout: float | None
