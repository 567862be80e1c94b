"""Makes the project's Python environment. Uses only the standard library."""

import os
import subprocess
import sys
from pathlib import Path

from checks.harness import ROOT

VENV = ROOT / ".venv"
REQUIREMENTS = ROOT / "scripts" / "requirements.txt"
OLDEST_PYTHON = (3, 11)


def install() -> None:
    python, installed = VENV / "bin" / "python", VENV / "installed-requirements.txt"
    if python.exists() and installed.exists() and installed.read_text() == REQUIREMENTS.read_text():
        return
    if sys.version_info < OLDEST_PYTHON:
        sys.exit(f"the tests need Python {'.'.join(map(str, OLDEST_PYTHON))} or later")
    print(f"Installing {REQUIREMENTS.relative_to(ROOT)} in {VENV.name}", flush=True)
    if not (VENV / "bin" / "pip").exists() or not python.exists():
        subprocess.run([sys.executable, "-m", "venv", VENV], check=True)
    subprocess.run(
        [python, "-m", "pip", "install", "-q", "--disable-pip-version-check", "-r", REQUIREMENTS], check=True
    )
    installed.write_text(REQUIREMENTS.read_text())


def enter() -> None:
    """Restarts the script inside .venv, unless it is there already. Ketch takes its NVRTC from there too."""
    try:
        install()
    except subprocess.CalledProcessError as error:
        sys.exit(f"cannot make {VENV}: {error}")
    os.environ["VIRTUAL_ENV"] = str(VENV)
    if Path(sys.prefix).resolve() != VENV.resolve():
        python = str(VENV / "bin" / "python")
        os.execv(python, [python, *sys.argv])
