"""Looks inside AMD's code objects, with the code object manager that comes with hiprtc."""

import ctypes
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import CFUNCTYPE, byref, c_char_p, c_size_t, c_uint64, c_void_p
from pathlib import Path

from checks.harness import CheckError

EXECUTABLE = 8
READ = CFUNCTYPE(c_uint64, c_uint64, c_void_p, c_uint64, c_void_p)
PRINT = CFUNCTYPE(None, c_char_p, c_void_p)
ANNOTATE = CFUNCTYPE(None, c_uint64, c_void_p)


def machine_code(elf: bytes) -> bytes:
    """The one section that holds instructions."""
    table, entry_bytes, count = struct.unpack_from("<Q10xHH", elf, 0x28)
    headers = (struct.unpack_from("<8xQ8xQQ", elf, table + index * entry_bytes) for index in range(count))
    (code,) = (elf[offset : offset + size] for flags, offset, size in headers if flags & 4)
    return code


class Inspector:
    def __init__(self, library: Path) -> None:
        self.comgr = ctypes.CDLL(str(library))

    def call(self, function: str, *arguments: object) -> None:
        if status := getattr(self.comgr, f"amd_comgr_{function}")(*arguments):
            raise CheckError(f"amd_comgr_{function} gave status {status}")

    @contextmanager
    def made(self, destroy: str, create: str, *arguments: object) -> Iterator[c_uint64]:
        handle = c_uint64()
        self.call(create, *arguments, byref(handle))
        try:
            yield handle
        finally:
            self.call(destroy, handle)

    def number(self, node: c_uint64, *path: str | int) -> int:
        if not path:
            text = ctypes.create_string_buffer(32)
            self.call("get_metadata_string", node, byref(c_size_t(len(text))), text)
            return int(text.value)
        key = path[0]
        step = ("metadata_lookup", key.encode()) if isinstance(key, str) else ("index_list_metadata", c_size_t(key))
        with self.made("destroy_metadata", step[0], node, step[1]) as child:
            return self.number(child, *path[1:])

    def facts(self, elf: bytes, *names: str) -> dict[str, int]:
        """Numbers that the compiler noted about the kernel, such as `vgpr_count`."""
        with self.made("release_data", "create_data", EXECUTABLE) as data:
            self.call("set_data", data, c_size_t(len(elf)), elf)
            with self.made("destroy_metadata", "get_data_metadata", data) as root:
                return {name: self.number(root, "amdhsa.kernels", 0, f".{name}") for name in names}

    def instructions(self, elf: bytes, arch: str) -> Iterator[str]:
        code, address, size = machine_code(elf), 0, c_uint64()
        printed: list[bytes] = []

        def read(start: int, to: int, count: int, _: object) -> int:
            part = code[start : start + count]
            ctypes.memmove(to, part, len(part))
            return len(part)

        callbacks = READ(read), PRINT(lambda text, _: printed.append(text)), ANNOTATE(lambda *_: None)
        isa = f"amdgcn-amd-amdhsa--{arch}".encode()
        with self.made("destroy_disassembly_info", "create_disassembly_info", isa, *callbacks) as info:
            while address < len(code):
                self.call("disassemble_instruction", info, c_uint64(address), None, byref(size))
                address += size.value
                yield printed.pop().decode().strip()
