"""Find a Java that can run Spark. Run as a script, this needs no other package, and exits with 0 if it finds one."""

from __future__ import annotations

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ADVICE = (
    "Spark needs a JDK, 17 or newer (or 8, for Spark 3.5). Install one (apt install openjdk-17-jre-headless, "
    "brew install openjdk@17, or conda install -c conda-forge openjdk=17), and put it on PATH or in JAVA_HOME."
)


def java_home() -> Path | None:
    """Return the first suitable Java of: JAVA_HOME, the one that `make` installs in the environment, that on PATH."""
    installed = [Path(sys.prefix, "java", "lib", "jvm"), Path(sys.prefix, "lib", "jvm")]
    homes = [Path(home) for home in (os.environ.get("JAVA_HOME"), *installed) if home]
    for java in (*(home / "bin" / "java" for home in homes), shutil.which("java")):
        if java and (home := _home_if_suitable(str(java))):
            return home
    return None


def _home_if_suitable(java: str) -> Path | None:
    """Return the home folder of a `java` executable, or None if it can't run Spark."""
    is_spark_3 = any(found.version.startswith("3.") for found in importlib.metadata.distributions(name="pyspark"))
    modules = [] if is_spark_3 else ["--add-modules=jdk.incubator.vector"]  # Trimmed runtimes lack this one.
    command = [java, *modules, "-XshowSettings:properties", "-version"]
    try:
        settings = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=60, check=True
        ).stderr
    except (OSError, subprocess.SubprocessError):
        return None
    version = re.search(r"java\.specification\.version = (?:1\.)?(\d+)", settings)
    home = re.search(r"java\.home = (.+)", settings)
    oldest = 8 if is_spark_3 else 17
    return Path(home[1].strip()) if version and home and int(version[1]) >= oldest else None


if __name__ == "__main__":
    sys.exit(None if java_home() else ADVICE)
