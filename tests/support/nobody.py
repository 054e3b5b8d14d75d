"""Run the tool as an ordinary user who cannot reach Docker."""

import os
import stat
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
NOBODY = 65534


def as_nobody(home, *arguments, reading=()):
    """`home` becomes theirs, and holds their cache. Only root can become another user, so anyone else stays as is."""
    env = {"HOME": home, "PATH": "/usr/bin:/bin", "PYTHONPATH": CHECKOUT, "PYTHONDONTWRITEBYTECODE": "1"}
    env |= {name: value for name, value in os.environ.items() if name.startswith("UV_")}
    command = [sys.executable, "-m", "builder", *arguments]
    if os.geteuid() == 0:
        subprocess.run(["chown", "-R", f"{NOBODY}:{NOBODY}", home], check=True)
        needed = [Path(path).resolve() for path in (sys.base_prefix, sys.prefix, CHECKOUT, home, *reading)]
        become = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
        command = ["bwrap", "--dev-bind", "/", "/", *_reaching(needed), "--chdir", home, *become, *command]
    else:
        env["BUILD_IMAGES_ENGINE"] = "sandbox"
    return subprocess.run(list(map(str, command)), cwd=home, env=env, capture_output=True, text=True)


def _reaching(paths):
    """Root's private folders, such as pytest's, are replaced by open ones that hold only these paths."""
    closed = {path: [it for it in path.parents if not it.stat().st_mode & stat.S_IXOTH] for path in paths}
    for folder in {folders[-1] for folders in closed.values() if folders}:
        yield from ("--tmpfs", folder)
    for path in sorted(path for path in paths if closed[path]):
        yield from ("--dir", path, "--bind", path, path)
