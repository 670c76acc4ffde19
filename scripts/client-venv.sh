#!/usr/bin/env bash
# client-venv.sh NAME: brings a Python environment of its own to tests/clients/NAME.txt, and prints its folder.
# These clients pin versions that clash with each other's and with the tests'.
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"
# shellcheck source=scripts/venv.sh
source scripts/venv.sh

pins=tests/clients/${1:-}.txt
[[ -f $pins ]] || stop "usage: client-venv.sh NAME, where tests/clients/NAME.txt exists"
VENV=${XDG_CACHE_HOME:-$HOME/.cache}/kaon/$1

"$VENV/bin/python" -c 'import pip' 2>/dev/null || create_venv
if ! pip_install --quiet --no-index -r "$pins" 2>/dev/null; then
    say "installing $pins into $VENV"
    pip_install -r "$pins"
fi
echo "$VENV"
