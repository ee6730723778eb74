#!/usr/bin/env bash
# One task a node. Submit it from the checkout; near its time limit it saves, and is requeued.
#   sbatch --nodes=2 --gpus-per-node=4 launch/slurm.sh --config=configs/gta5.py
#SBATCH --job-name=mas3
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -euo pipefail
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
coordinator=${nodes[0]}:$((20000 + SLURM_JOB_ID % 10000))
out_of_time=false
trap 'out_of_time=true' USR1
# shellcheck disable=SC2016  # each task expands its own rank
srun --kill-on-bad-exit bash -c \
  'exec launch/multi_host.sh "$0" "$SLURM_NTASKS" "$SLURM_PROCID" "$@"' "$coordinator" "$@" &
status=0
wait $! || status=$?
if $out_of_time; then
  scancel --signal=TERM "$SLURM_JOB_ID" # reaches the tasks, and not this script
  wait $! || exec scontrol requeue "$SLURM_JOB_ID"
  status=0
fi
exit "$status"
