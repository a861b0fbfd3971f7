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
# goes back in the queue, where the same command resumes it.

# Reads this job's output file, to which every requeue appends.
last_stop() {
  [[ -f /proc/$$/fd/1 ]] && grep -ao 'stopped after step [1-9][0-9]*' "/proc/$$/fd/1" | tail -n 1
}
began_at=$(last_stop)

# Open MPI needs pmix. For MPICH, set SLURM_MPI_TYPE=pmi2. Without --kill-on-bad-exit=0, some
# clusters would signal the other ranks at the first exit, and srun could report that signal.
srun --mpi="${SLURM_MPI_TYPE:-pmix}" --cpus-per-task="$SLURM_CPUS_PER_TASK" \
  --kill-on-bad-exit=0 --wait=120 turnout train "$@"
status=$?
[[ $status -eq 75 ]] || exit "$status"

# If the signal comes before the first step, it would do so after every requeue too.
if [[ $(last_stop) == "$began_at" ]]; then
  echo "train.sbatch: not requeued, because the job's output shows no new step; submit it again" \
    "with a longer --time, or a later --signal" >&2
else
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
