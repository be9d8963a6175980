# With one replica a kill takes the last copy. The survivors load the checkpoint of step 10 and go on.
train: {steps: 25}
parallel: {dp: 1, tp: 4}
checkpoint: {every: 10}
faults:
  - {step: 15, rank: 2, action: kill}
output: runs/rollback
