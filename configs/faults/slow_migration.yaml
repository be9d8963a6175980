# A rank comes back, and its units reach it behind several steps, at most 1 MB in each.
# Compare the `migration` events with those of a run with migration.overlap=false.
train: {steps: 30, global_batch: 14}
migration: {overlap: true, budget_mb: 1}
faults:
  - {step: 5, rank: 3, action: kill, phase: backward}
  - {step: 10, rank: 3, action: rejoin}
output: runs/slow_migration
