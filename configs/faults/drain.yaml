# With one replica, every unit has one copy. A drained rank hands its units over, so nothing is lost.
train: {steps: 30}
parallel: {dp: 1, tp: 4}
faults:
  - {step: 10, rank: 2, action: drain}
  - {step: 20, rank: 2, action: rejoin}
output: runs/drain
