#!/bin/bash
# Trains on several nodes, and goes on after each time limit and preemption with no step lost.
#
#   sbatch train.sbatch train.py --epochs 10
#
# Add your cluster's partition and GPUs, as in `sbatch --gpus-per-node=8 --nodes=4 ...`.

#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# Keeps out the supervisors of other jobs. srun passes it to every node.
INSTEP_TOKEN=$(head -c 24 /dev/urandom | base64)
export INSTEP_TOKEN

# instep takes the hosts, their order and a port from Slurm.
srun instep run --nproc-per-node "${RANKS_PER_NODE:-auto}" --shutdown-timeout 110 "$@"
status=$?

# Slurm's warning of the time limit has made the Job save. After a preemption, Slurm requeues by itself.
if ((status == 128 + $(kill -l USR1))); then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
