# Rank 1 runs at half speed and gets less work. Later it recovers, and gets its share back.
train: {steps: 60, global_batch: 28, micro_batch: 16}
parallel: {dp: 2, tp: 2}
faults:
  - {step: 5, rank: 1, action: slow, factor: 2}
  - {step: 35, rank: 1, action: slow, factor: 1}
output: runs/straggler
