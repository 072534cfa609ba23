#!/bin/bash
# sbatch examples/train.slurm encodec_24khz --data /corpus --out /shared/runs/24khz
#
# One task a GPU. Two minutes before the time limit SLURM sends SIGTERM, all processes save the same step, and the
# job puts itself back in the queue; the same command then resumes.
#
# Ask for --gpus-per-node, and not --gpus-per-task: NCCL needs each task to see its neighbours' GPUs. Each takes its own.
#SBATCH --job-name=codec
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@120
#SBATCH --requeue
#SBATCH --open-mode=append

# SLURM 22.05 to 23.11 does not pass --cpus-per-task on to srun.
srun --label --cpus-per-task="$SLURM_CPUS_PER_TASK" codec train "$@"
status=$?
if [ "$status" -eq 143 ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
