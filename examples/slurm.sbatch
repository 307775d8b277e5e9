#!/bin/bash
# The paper's GSM8K run. From the repository's root: sbatch examples/slurm.sbatch [--setting VALUE ...]
# Submitting it again goes on from the last checkpoint. OUTPUT must be on a file system that all nodes share.
#SBATCH --job-name=canvasanneal
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

source .venv/bin/activate
# SIGTERM comes five minutes before the time limit. By default torchrun would allow 30 seconds to save.
# PyTorch 2.13 reads this variable, and 2.11 does not.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=240
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

srun --kill-on-bad-exit --cpus-per-task "$SLURM_CPUS_PER_TASK" \
    torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node gpu \
    --rdzv-backend c10d --rdzv-endpoint "$first_node:29500" --rdzv-id "$SLURM_JOB_ID" \
    -m canvasanneal.train --recipe gsm8k --output "${OUTPUT:-runs/gsm8k}" --resume "$@"
