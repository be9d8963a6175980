# Without a balance loss the router grows lopsided. Busy experts get further copies; see the `load` events.
router: {aux_loss_coef: 0}
train: {steps: 60, global_batch: 24, lr: 3e-3}
parallel: {dp: 1, tp: 4, spare_experts: 2}
migration: {rebalance_every: 10}
output: runs/rebalance
