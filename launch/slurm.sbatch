#!/usr/bin/env bash
# Trains on a Slurm cluster, and requeues itself until the run is finished. From the checkout, in its environment:
#
#     sbatch launch/slurm.sbatch runs/NAME --config gpt2-124m --ds_config z2 data.path=data/packed
#
# The first argument is the run folder, which all nodes must share. To end the job for good, use scancel.
#SBATCH --job-name=tinyds
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --signal=USR1@300
#SBATCH --open-mode=append
set -euo pipefail

run=${1:?give the run folder first}
shift

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))
export WORLD_SIZE=$SLURM_NTASKS LOCAL_WORLD_SIZE=${SLURM_NTASKS_PER_NODE:-1}
# If a node's name resolves to a loopback address, name the interface: export GLOO_SOCKET_IFNAME=eth0
rm -f "$run/.tinyds-ended"

# Slurm starts the ranks itself, so that its signals reach them: torchrun would die of SIGUSR1.
# Five minutes before the time limit, or on pre-emption, the ranks save and exit with status 0.
srun --kill-on-bad-exit bash -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID exec python -m tinyds train "$@"' \
    tinyds "$@" "training.output_dir=$run"

if grep -qsxE 'signal|time' "$run/.tinyds-ended"; then  # not when finished, nor after stop_at_step or a STOP file
    scontrol requeue "$SLURM_JOB_ID"
fi
