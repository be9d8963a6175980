# Each slice of optimizer state is in two of the four replicas, so a kill needs no rollback.
train: {steps: 20, global_batch: 28}
parallel: {dp: 4, tp: 2, shard_optimizer: true}
faults:
  - {step: 10, rank: 2, action: kill, phase: backward}
output: runs/sharded_optimizer
