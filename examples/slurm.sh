#!/bin/bash
# A comparison on a Ray cluster that lasts as long as one Slurm job.
# Submit it from a shared folder with `sbatch slurm.sh`, and submit it again if it runs out of time.
# Leave out --gpus-per-node to train on CPUs. --no-kill lets the job outlive a lost node.
#SBATCH --nodes=4 --ntasks-per-node=1 --cpus-per-task=16 --gpus-per-node=2 --time=12:00:00
#SBATCH --no-kill
set -e
source .venv/bin/activate

# Keep Ray from reporting its use, and from probing for cloud metadata.
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=off
[ -e ~/ray_bootstrap_config.yaml ] || echo '{}' > ~/ray_bootstrap_config.yaml

size="--num-cpus=$SLURM_CPUS_PER_TASK --num-gpus=${SLURM_GPUS_ON_NODE:-0}"
ray start --head --port=6379 --include-dashboard=false $size
export RAY_ADDRESS=$SLURMD_NODENAME:6379
for node in $(scontrol show hostnames | grep -vx "$SLURMD_NODENAME"); do
    srun --nodes=1 --ntasks=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" --nodelist="$node" \
        ray start --address="$RAY_ADDRESS" $size --block &
done

# Wait for the nodes, so that all are checked before any training.
timeout 300 python -c "
import ray, time
ray.init()
while len(ray.nodes()) < $SLURM_JOB_NUM_NODES:
    time.sleep(1)" || echo "Some nodes have not joined yet"

fedalign compare cifar10 --vary strategy.name=fedavg,fedpfn --tune client.lr --out runs/study
