#!/usr/bin/env bash
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=32
#SBATCH --time=4:00:00
#SBATCH --signal=USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append

# sbatch train.sbatch run.toml
# Ten minutes before the limit, SLURM signals the ranks. They save and exit with 75, and the job
# goes back in the queue, where the same command resumes it. With a --time of under half an hour,
# shorten that warning too, or it may come before the first step every time.
#
# Open MPI needs pmix. For MPICH, set SLURM_MPI_TYPE=pmi2. Without --kill-on-bad-exit=0, some
# clusters would signal the other ranks at the first exit, and srun could report that signal.
srun --mpi="${SLURM_MPI_TYPE:-pmix}" --cpus-per-task="$SLURM_CPUS_PER_TASK" \
  --kill-on-bad-exit=0 --wait=120 turnout train "$@"
status=$?
if [[ $status -eq 75 ]]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
