# A seeded schedule of faults, each repaired.
train: {steps: 100, global_batch: 14}
resilience: {heartbeat_seconds: 3}
checkpoint: {every: 20}
random_faults:
  seed: 1
  mean_steps_between: 8
  repair_steps: 6
  until_step: 90
  actions: {kill: 6, drain: 2, hang: 1, slow: 1}
  phases: [forward, dispatch, backward, sync, commit]
output: runs/random_faults
