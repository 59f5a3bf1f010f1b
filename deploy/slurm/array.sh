#!/bin/bash
# Submits a job as an array of parts, and one more job that finishes the outputs.
#   ./array.sh node.toml 100 [options for sbatch]
set -euo pipefail

if [[ $# -lt 2 || ! -f $1 || ! $2 =~ ^[1-9][0-9]*$ ]]; then
    echo "Usage: $0 JOB.toml PARTS [options for sbatch]" >&2
    exit 2
fi
job=$1 parts=$2 script=$(dirname -- "$0")/requeue.sbatch
shift 2

array=$(sbatch --parsable "$@" --array="0-$((parts - 1))" "$script" "$job" "$parts")
# afterany: the last job also does whatever a failed or cancelled part left.
last=$(sbatch --parsable "$@" --dependency="afterany:${array%%;*}" "$script" "$job")
echo "Submitted array ${array%%;*}, and job ${last%%;*} to finish it"
