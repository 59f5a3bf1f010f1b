#!/bin/bash
# Runs a job on one node, and goes back into the queue shortly before the wall time.
#   sbatch requeue.sbatch node.toml
# array.sh adds a second argument, the number of parts.
#SBATCH --job-name=sepdask
#SBATCH --cpus-per-task=8
#SBATCH --mem-per-cpu=2G
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

job=${1:?Usage: sbatch requeue.sbatch JOB.toml}
sepdask run "$job" ${2:+--part "$SLURM_ARRAY_TASK_ID/$2"} &
run=$!

out_of_time() {
    kill -TERM "$run"
    wait "$run" && exit
    # The job ID of an array's last task would name the whole array.
    task=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
    scontrol requeue "${task:-$SLURM_JOB_ID}"
    exit 75
}
trap out_of_time USR1
wait "$run"
