#!/bin/bash
# The driver of a job with kind = "slurm", which submits the workers' jobs itself.
#   sbatch jobqueue.sbatch jobqueue.toml
#SBATCH --job-name=sepdask-driver
#SBATCH --cpus-per-task=2
#SBATCH --mem=4G
#SBATCH --time=24:00:00
#SBATCH --signal=B:TERM@120

# With exec, the driver gets SLURM's signals, and cancels its workers' jobs when it stops.
exec sepdask run "${1:?Usage: sbatch jobqueue.sbatch JOB.toml}"
