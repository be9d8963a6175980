# A NaN, a wrong gradient, an error of a GPU and the coordinator's death. Every step still equals one process's.
train: {steps: 30, global_batch: 14}
resilience: {verify_every: 5, max_restarts: 1}
faults:
  - {step: 4, rank: 1, action: nan, phase: backward}
  - {step: 10, rank: 2, action: corrupt}
  - {step: 16, rank: 5, action: device_error}
  - {step: 24, rank: 4, action: kill_coordinator, phase: commit}
output: runs/sick_hardware
