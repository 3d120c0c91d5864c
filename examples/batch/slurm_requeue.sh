#!/bin/bash
# A job that saves before its time is up, and puts itself back in the queue.
# Submit from the checkout: sbatch examples/batch/slurm_requeue.sh [arguments of the example]
#SBATCH --job-name=digits
#SBATCH --time=00:10:00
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
roundel run python examples/resume_digits.py "$@" &
job=$!
trap 'kill -USR1 "$job"; wait "$job"; scontrol requeue "$SLURM_JOB_ID"; exit' USR1
wait "$job"
