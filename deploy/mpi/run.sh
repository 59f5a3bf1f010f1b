#!/bin/bash
# Runs a job with kind = "mpi". Two ranks direct it, and each of the others is a worker.
#   ./run.sh job.toml -n 34 [options for mpirun]
#   sbatch --ntasks=34 run.sh job.toml
#SBATCH --job-name=sepdask
#SBATCH --mem-per-cpu=2G
#SBATCH --time=04:00:00

job=${1:?Usage: run.sh JOB.toml [options for mpirun]}
shift
# Ranks on other nodes get neither this shell's PATH nor its environment from every mpirun.
sepdask=$(command -v sepdask) || { echo "sepdask is not on the PATH." >&2; exit 2; }
exec mpirun "$@" env OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 "$sepdask" run "$job"
