# Rank 0 dies, and later the same slot of the other replica: 4+4 -> 3+4 -> 3+3.
train: {steps: 30, global_batch: 14}
faults:
  - {step: 10, rank: 0, action: kill, phase: dispatch}
  - {step: 20, rank: 4, action: kill, phase: commit}
output: runs/two_kills
