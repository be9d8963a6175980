# Each replica has one sequence, so none can move. While rank 3 is away, its group lends tokens to the other replica.
train: {steps: 30, global_batch: 2, micro_batch: 1}
parallel: {dp: 2, tp: 4, lend_tokens: true}
faults:
  - {step: 10, rank: 3, action: kill}
  - {step: 20, rank: 3, action: rejoin}
output: runs/lending
