#!/bin/sh
# get-python.sh VENV VERSION: make an empty environment with that Python: from PATH, from pyenv, or from conda-forge.
set -e
for python in "python$2" "${PYENV_ROOT:-$HOME/.pyenv}/versions/$2".*/bin/python "$1-python/bin/python"; do
    "$python" -c '' 2>/dev/null && exec "$python" -m venv --clear "$1"
done
"$(dirname "$0")/conda-install.sh" "$1-python" "python=$2" || { echo "Install Python $2, or micromamba." >&2; exit 1; }
"$1-python/bin/python" -m venv --clear "$1"
