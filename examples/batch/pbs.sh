#!/bin/bash
# Submit from the checkout: qsub examples/batch/pbs.sh
#PBS -N digits
#PBS -j oe
#PBS -l walltime=00:10:00
#PBS -l select=2:ncpus=32:ngpus=4
#PBS -l place=scatter:excl
set -e
cd "$PBS_O_WORKDIR"

# Load your MPI here, as in: module load openmpi
source .venv/bin/activate

roundel doctor # a record, in the job's log, of where the ranks are and how fast they talk
roundel run python examples/train_digits.py "$@"
