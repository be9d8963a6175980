#!/bin/bash
# sbatch configs/slurm.sbatch CONFIG [section.key=value ...]
# One replica for each node, and one rank for each GPU. The config's `output` must be a folder that all nodes share.
# A node's one task starts all its ranks, so it needs the CPUs of all. --mem=0 asks for all of the node's memory.
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --mem=0
#SBATCH --no-kill
#SBATCH --signal=B:TERM@300

: "${SLURM_GPUS_ON_NODE:?the job has no GPUs; submit it with sbatch and --gpus-per-node}"

# The coordinator runs with this script, on the first node. To outlive that node too, run it on a head node instead.
address=$(hostname):29600
nonuniform store --host "$(hostname)" --port 29600 >/dev/null &  # The first task prints the same events.
store=$!
trap 'kill -TERM $store' TERM  # Five minutes before the time limit: save and stop.

# In Slurm 22.05, srun does not inherit --cpus-per-task.
srun --no-kill --kill-on-bad-exit=0 --wait=0 --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    nonuniform train "$@" \
    parallel.dp="$SLURM_JOB_NUM_NODES" parallel.tp="$SLURM_GPUS_ON_NODE" resilience.store="$address" &
tasks=$!

# The trap interrupts `wait`.
while kill -0 $tasks 2>/dev/null; do
    wait $tasks
done

# The status is the coordinator's, because srun reports a lost node even if the job survived it.
for _ in {1..15}; do
    if ! kill -0 $store 2>/dev/null; then
        wait $store
        exit
    fi
    sleep 1
done

# The tasks never reached the coordinator, for example because the config was refused.
kill -TERM $store
wait $tasks
