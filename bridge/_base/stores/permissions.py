"""Handle the umasks of this process and of Hadoop, which are independent of each other."""

from __future__ import annotations

import os
import re
import stat
import uuid
from pathlib import Path

from ..errors import DatasetError
from .hadoop import Settings

UMASK = "fs.permissions.umask-mode"
SHIFTS = {"u": 6, "g": 3, "o": 0}
BITS = {"r": 4, "w": 2, "x": 1}


def hadoop_umask(settings: Settings) -> int:
    """Parse Hadoop's umask, which gives either the bits to clear, as in 077, or those to allow, as in u=rwx,g=,o=."""
    text = settings.get(UMASK) or "022"
    if re.fullmatch(r"[01]?[0-7]{3}", text):
        return int(text, 8) & 0o777
    allowed = 0
    for clause in text.split(","):
        match = re.fullmatch(r"\s*([ugoa]*)([=+-])([rwx]*)\s*", clause)
        if not match:
            raise DatasetError(f"Hadoop's {UMASK} is {text!r}, which is not a umask. Write it like 077.")
        bits = 0 if match[2] == "-" else sum(BITS[letter] for letter in set(match[3]))
        # In Hadoop, a clause replaces the earlier clauses for the same users.
        for who in match[1].replace("a", "ugo") or "ugo":
            allowed = allowed & ~(7 << SHIFTS[who]) | bits << SHIFTS[who]
    return 0o777 & ~allowed


def apply_umask(folder: Path) -> None:
    """Apply this process's umask to a local folder that Spark wrote, and to everything in it.

    Hadoop sets the modes of local files itself, to 644 and 755 by default. Files of other users are left alone.
    """
    # A new folder reveals the mask. `os.umask` can't read it without changing it for other threads.
    probe = folder / f".{uuid.uuid4().hex}"
    probe.mkdir()
    probe_status = probe.stat()
    probe.rmdir()
    forbidden = 0o777 & ~probe_status.st_mode
    for path in (folder, *folder.rglob("*")):
        status = path.lstat()
        if status.st_mode & forbidden and status.st_uid == probe_status.st_uid and not stat.S_ISLNK(status.st_mode):
            os.chmod(path, stat.S_IMODE(status.st_mode) & ~forbidden)
