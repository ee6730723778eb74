#!/usr/bin/env bash
# Run once on each host, with that host's rank. All hosts must see the same work directory.
#   launch/multi_host.sh HOST0:PORT NUM_HOSTS RANK --config=configs/gta5.py --workdir=/shared/run
set -euo pipefail
if (($# < 4)); then
  echo "usage: $0 HOST0:PORT NUM_HOSTS RANK FLAGS..." >&2
  exit 2
fi
exec "$(dirname "$0")/one_host.sh" --coordinator="$1" --num_processes="$2" --process_id="$3" "${@:4}"
