"""Environments for the other loaders, under .venv-peers, so that their pins don't touch ours."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

PACKAGES = {
    "torch": ["torchvision", "datasets", "mosaicml-streaming>=0.13", "litdata"],
    "petastorm": ["petastorm", "pyarrow<15", "numpy<2", "pandas<2.2"],  # It uses an API that pyarrow 15 dropped.
}
TITLES = {
    "datasets": "Hugging Face `datasets`",
    "streaming": "Mosaic Streaming",
    "litdata": "LitData",
    "petastorm": "Petastorm",
}
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
}


def python_of(peer: str) -> Path:
    """Return the interpreter that has the peer, which is installed on first use."""
    name = "petastorm" if peer == "petastorm" else "torch"
    folder = Path(__file__).parents[1] / ".venv-peers" / name
    if not (folder / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin" / "pip", "install", "-q", "--no-compile", *PACKAGES[name]], check=True)
        (folder / "ready").touch()
    return folder / "bin" / "python"


def peer_rates(script: str, peer: str, *arguments: str) -> list[float]:
    """Run a script of this folder for a peer, and return the numbers in the last line that it prints."""
    command = [python_of(peer), Path(__file__).with_name(script), peer, *arguments]
    result = subprocess.run(command, env=os.environ | OFFLINE, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{peer} failed: {result.stderr[-1500:]}")
    return list(map(float, result.stdout.splitlines()[-1].split()))
