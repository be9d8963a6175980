# Each piece of the weights, gradients and moments is in two of the four replicas, so a kill needs no rollback.
train: {steps: 20, global_batch: 28}
parallel: {dp: 4, tp: 2, fsdp: true}
faults:
  - {step: 10, rank: 2, action: kill, phase: backward}
output: runs/fsdp
