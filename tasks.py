"""Installs shuffledet into .venv and runs a task there, on any system: `python tasks.py demo`."""

import argparse
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
BIN = VENV / ("Scripts" if sys.platform == "win32" else "bin")
# For each task, what it installs (`base`, or an extra), and then its commands.
TASKS = {
    "demo": ("base", ["shuffledet train --cfg configs/demo.yaml"]),
    "test": ("dev", ["pytest -n auto --maxprocesses 4"]),
    "lint": ("dev", ["ruff check .", "ruff format --check .", "mypy", "lint-imports"]),
}


def run(command: str) -> None:
    print(command, flush=True)
    program, *arguments = command.split()
    if status := subprocess.call([BIN / program, *arguments], cwd=ROOT):
        sys.exit(status)


def install(extra: str) -> None:
    """An empty file in .venv marks a finished install, until pyproject.toml changes."""
    mark = VENV / f".{extra}"
    if mark.exists() and mark.stat().st_mtime >= (ROOT / "pyproject.toml").stat().st_mtime:
        return
    if not any(BIN.glob("pip*")):
        venv.create(VENV, with_pip=True, symlinks=sys.platform != "win32")
    run("python -m pip install -e " + ("." if extra == "base" else f".[{extra}]"))
    mark.touch()
    (VENV / ".base").touch()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=[*TASKS, "install"])
    parser.add_argument("extra", nargs="?", default="base", help="for `install`, an extra such as dev")
    given = parser.parse_args()
    extra, commands = TASKS.get(given.task, (given.extra, []))
    install(extra)
    for command in commands:
        run(command)


if __name__ == "__main__":
    main()
