#!/bin/bash
# A job that saves before its time is up, and puts itself back in the queue.
# Submit from the checkout: bsub < examples/batch/lsf_requeue.sh
#BSUB -J digits
#BSUB -o digits.%J.log
#BSUB -W 0:10
# For a cluster with jsrun. Elsewhere, in place of this: -n 16 -R "span[ptile=8]" -gpu "num=4"
#BSUB -nnodes 2
# Two minutes before the limit, every process of the job gets SIGUSR2.
#BSUB -wa USR2
#BSUB -wt 2
# This exit status requeues it.
#BSUB -Q 99

source .venv/bin/activate

trap 'exit 99' USR2 # the shell runs it once the command below has ended
roundel run python examples/resume_digits.py "$@"
