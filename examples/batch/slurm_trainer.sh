#!/bin/bash
# A stock Trainer script that goes on from its own checkpoints, after a crash or the time limit.
# Submit from the checkout: sbatch examples/batch/slurm_trainer.sh book.txt [more arguments]
#SBATCH --job-name=lora
#SBATCH --time=04:00:00
#SBATCH --nodes=2
#SBATCH --gpus-per-node=4
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=32
#SBATCH --requeue
#SBATCH --open-mode=append
# Two minutes before the limit, and to this shell.
#SBATCH --signal=B:USR1@120

source .venv/bin/activate

# In the background, since a shell runs no trap while it waits for a command.
roundel run --max-restarts 3 python examples/trainer_lora.py "$@" &
job=$!
# The script does not catch the warning, so the steps since its last checkpoint are done again.
trap 'kill -TERM "$job"; wait "$job"; scontrol requeue "$SLURM_JOB_ID"; exit' USR1
wait "$job"
