# Two replicas of two stages, each a TP group of two ranks with two chunks of layers. One stage goes on narrower for a while.
model: {num_hidden_layers: 8}
train: {steps: 30, global_batch: 16, micro_batch: 2}
parallel: {dp: 2, pp: 2, interleave: 2, tp: 2}
faults:
  - {step: 10, rank: 3, action: kill}
  - {step: 20, rank: 3, action: rejoin}
output: runs/pipeline
