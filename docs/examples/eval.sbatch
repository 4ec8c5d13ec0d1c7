#!/usr/bin/env bash
# sbatch eval.sbatch MODEL DATA OUT. A job that is requeued or submitted again resumes.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=128
#SBATCH --time=01:00:00
#SBATCH --requeue
set -euo pipefail

first_node="$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)"

srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit \
    torchrun --nnodes "$SLURM_NNODES" --nproc-per-node gpu \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$first_node:29500" \
    -m benchbench eval "$1" --data-root "$2" --out "$3"
