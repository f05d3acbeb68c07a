#!/bin/sh
# conda-install.sh PREFIX PACKAGE: install from conda-forge, with whichever installer there is.
for installer in micromamba mamba conda; do
    if command -v "$installer" >/dev/null; then
        echo "Installing $2 from conda-forge into $1"
        mkdir -p "$(dirname "$1")"
        exec "$installer" create -q -y -p "$(cd "$(dirname "$1")" && pwd)/$(basename "$1")" --override-channels -c conda-forge "$2" >/dev/null
    fi
done
exit 1
