#!/bin/bash
# Submit from the checkout: sbatch examples/batch/slurm.sh [arguments of the example]
#SBATCH --job-name=digits
#SBATCH --time=00:10:00
#SBATCH --nodes=2
#SBATCH --gpus-per-node=4
# All of a node's CPUs as one task: roundel run shares them among its ranks.
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=32
set -e

# Load your MPI here, as in: module load openmpi
source .venv/bin/activate

roundel doctor # a record, in the job's log, of where the ranks are and how fast they talk
roundel run python examples/train_digits.py "$@"
