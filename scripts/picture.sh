#!/usr/bin/env bash
# Makes docs/report.png again, from the report of a real run of picture_job.py.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"

export XDG_STATE_HOME=$folder
cp "$root/scripts/picture_job.py" train.py
instep run --nproc-per-node 4 train.py
instep report -o report.html
HOME=$folder chromium --headless --no-sandbox --disable-gpu --disable-lcd-text --hide-scrollbars \
  --host-resolver-rules='MAP * ~NOTFOUND' --no-proxy-server --window-size=1000,800 \
  --screenshot="$root/docs/report.png" report.html 2>/dev/null
