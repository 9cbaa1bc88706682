#!/usr/bin/env bash
# Runs lsm.fit with a task a GPU, and goes back into the queue until the run is finished:
#   sbatch --nodes 2 cluster/fit.sbatch --config nri/default --data.path tracks.csv --run_dir runs/tracks
# Activate the environment first. All nodes must see the data and the run folder.
#SBATCH --job-name=lsm
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@120
#SBATCH --requeue
#SBATCH --open-mode=append

export OMP_NUM_THREADS="${SLURM_CPUS_PER_TASK:-1}"
# A requeued job keeps its id, and so its folder. A --run_dir of yours comes later, and wins.
srun python -m lsm.fit --run_dir "runs/slurm-$SLURM_JOB_ID" \
  --trainer.num_nodes "$SLURM_JOB_NUM_NODES" --trainer.devices "$SLURM_NTASKS_PER_NODE" "$@"
status=$?

# 143 is a run that saved on SIGTERM. scancel also ends this script, so a cancelled job is not requeued.
if [ "$status" -eq 143 ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
