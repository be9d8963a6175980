# A rank is restarted by itself, twice. After its third death it stays empty.
train: {steps: 40, global_batch: 14}
resilience: {max_restarts: 2}
faults:
  - {step: 10, rank: 5, action: kill}
  - {step: 20, rank: 5, action: kill}
  - {step: 30, rank: 5, action: kill}
output: runs/restart
