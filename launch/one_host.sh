#!/usr/bin/env bash
# One process drives every GPU of this host. After a preemption, run the same command again.
#   launch/one_host.sh --config=configs/gta5.py --config.data_root=/data --workdir=gs://bucket/run
set -euo pipefail
export XLA_PYTHON_CLIENT_MEM_FRACTION=${XLA_PYTHON_CLIENT_MEM_FRACTION:-0.9}
exec "${PYTHON:-python3.14}" -m mas3_jax.main "$@"
