"""Lets kernels be compiled side by side in further interpreters, since NVRTC and hiprtc take one at a time in each."""

import sys
from pathlib import Path

from ketch import _native

# It loads the native module alone, so that a child starts in milliseconds and runs nothing of the user's.
CHILD = "import sys; sys.path.append(sys.argv[1]); import _native; _native.isolate_compiler([], sys.argv[2])"


def allow_children() -> None:
    # In a frozen or an embedding program, the executable is that program.
    if not getattr(sys, "frozen", False) and Path(sys.executable or "").name.startswith("python"):
        _native.isolate_compiler([sys.executable, "-I", "-S", "-c", CHILD, str(Path(_native.__file__).parent)], None)
