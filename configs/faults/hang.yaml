# One process freezes, and in another only the training thread does. Each is evicted; its peers are not.
train: {steps: 30, global_batch: 14}
resilience: {heartbeat_seconds: 3, progress_seconds: 6}
faults:
  - {step: 10, rank: 1, action: hang, phase: sync}
  - {step: 20, rank: 6, action: stall, phase: backward}
output: runs/hang
