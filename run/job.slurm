#!/usr/bin/env bash
# A job that saves its progress before the time limit and queues itself again. From the project's folder:
#     sbatch run/job.slurm smooth case.toml --out result
#SBATCH --job-name=zakai
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=32
#SBATCH --mem-per-cpu=3G
#SBATCH --time=04:00:00
#SBATCH --signal=B:TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -u
root=${ZAKAI_ROOT:-$SLURM_SUBMIT_DIR}

"$root/run/env" mpirun -n "$SLURM_NTASKS" zakai "$@" --resume &
job=$! stopped=
trap 'stopped=yes; kill -TERM $job' TERM
wait $job
status=$?
if [ "$stopped" ]; then
  wait $job  # for the checkpoint
  scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
