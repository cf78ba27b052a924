#!/bin/bash
# sbatch --nodes=8 slurm/scaling.sh [flags of train.py]
# Trains on synthetic data on 1, 2, 4... of the job's ranks, with the same work for each rank, and prints a table.
#SBATCH --job-name=scaling
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=14
#SBATCH --hint=nomultithread
#SBATCH --time=0:30:00

# Slurm runs a spooled copy of this file, so ask it where the original lies.
script=$(scontrol show job "${SLURM_JOB_ID:?submit this script with sbatch}" | sed -n 's/^ *Command=//p' | head -n 1)
here=$(dirname "${script%%.sh *}")
[[ -f $here/job.sh ]] || here=$SLURM_SUBMIT_DIR/slurm
# shellcheck source=slurm/job.sh
source "$here/job.sh" || exit 2
default_recipe "$project/configs/resnet50.yaml" "$@"

per_rank=${BATCH_PER_RANK:-256}
steps=${STEPS:-60}
per_node=${SLURM_NTASKS_PER_NODE:?ask for --ntasks-per-node}
all_ranks=$((SLURM_JOB_NUM_NODES * per_node))
throughputs=''
ranks=1
while true; do
    nodes=$(((ranks + per_node - 1) / per_node))
    run=runs/scaling-$SLURM_JOB_ID/ranks-$ranks
    # Only the second half counts: the first includes cuDNN's search for its fastest plans.
    (SLURM_NNODES=$nodes SLURM_JOB_NUM_NODES=$nodes SLURM_NTASKS_PER_NODE=$((ranks / nodes)) \
        hvdtrain launch --ranks "$ranks" --run-dir "$run" \
        "${recipe[@]}" --synthetic --global-batch-size $((ranks * per_rank)) --micro-batch-size "$per_rank" \
        --max-steps "$steps" --log-steps $(((steps + 1) / 2)) "$@") || exit
    throughput=$(sed -n 's/.*"images_per_second": \([0-9.]*\).*/\1/p' "$run/metrics.jsonl" | tail -n 1)
    throughputs+="$nodes $ranks $throughput"$'\n'
    ((ranks < all_ranks)) || break
    # The ranks double until they fill one node, and then the nodes do.
    most=$((ranks < per_node ? per_node : all_ranks))
    ranks=$((2 * ranks < most ? 2 * ranks : most))
done
printf %s "$throughputs" | awk '
    NR == 1 { one = $3; print "nodes  ranks   images/s  efficiency" }
    { printf "%5d %6d %10.1f %10.0f%%\n", $1, $2, $3, 100 * $3 / (one * $2) }' |
    tee "runs/scaling-$SLURM_JOB_ID/table.txt"
