"""Makes the project's Python environments. Uses only the standard library."""

import os
import subprocess
import sys
from pathlib import Path

from checks.harness import CACHE, ROOT

VENV = ROOT / ".venv"
REQUIREMENTS = ROOT / "scripts" / "requirements.txt"
EXPORT_REQUIREMENTS = ROOT / "scripts" / "requirements-export.txt"
OLDEST_PYTHON = (3, 11)


def install(venv: Path, requirements: Path) -> Path:
    """Returns the environment's interpreter."""
    python, installed = venv / "bin" / "python", venv / "installed-requirements.txt"
    if python.exists() and installed.exists() and installed.read_text() == requirements.read_text():
        return python
    if sys.version_info < OLDEST_PYTHON:
        sys.exit(f"the tests need Python {'.'.join(map(str, OLDEST_PYTHON))} or later")
    print(f"Installing {requirements.relative_to(ROOT)} in {venv.relative_to(ROOT)}", flush=True)
    if not (venv / "bin" / "pip").exists() or not python.exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    options = "-q", "--disable-pip-version-check", "--no-compile"
    subprocess.run([python, "-m", "pip", "install", *options, "-r", requirements], check=True)
    installed.write_text(requirements.read_text())
    return python


def export_python() -> Path:
    """PyTorch has an environment of its own, where Ketch does not find its CUDA libraries."""
    return install(CACHE / "export-venv", EXPORT_REQUIREMENTS)


def enter() -> None:
    """Restarts the script inside .venv, unless it is there already. Ketch takes its NVRTC from there too."""
    try:
        python = str(install(VENV, REQUIREMENTS))
    except subprocess.CalledProcessError as error:
        sys.exit(f"cannot make {VENV}: {error}")
    os.environ["VIRTUAL_ENV"] = str(VENV)
    if Path(sys.prefix).resolve() != VENV.resolve():
        os.execv(python, [python, *sys.argv])
