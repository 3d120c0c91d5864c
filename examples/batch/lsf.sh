#!/bin/bash
# Submit from the checkout: bsub < examples/batch/lsf.sh
#BSUB -J digits
#BSUB -o digits.%J.log
#BSUB -W 0:10
# For a cluster with jsrun. Elsewhere, in place of this: -n 16 -R "span[ptile=8]" -gpu "num=4"
#BSUB -nnodes 2
set -e

# Load your MPI here, as in: module load spectrum-mpi
source .venv/bin/activate

roundel doctor # a record, in the job's log, of where the ranks are and how fast they talk
# By hand, for nodes with 6 GPUs and 42 cores: jsrun -r1 -a6 -g6 -c42 -bpacked:7 python ...
roundel run python examples/train_digits.py "$@"
