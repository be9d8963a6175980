# A place to start: a small model on the embedded text, with validation. See docs/reference/config.md for every key.
model:
  hidden_size: 128
  num_hidden_layers: 2
  num_attention_heads: 8
  num_key_value_heads: 4
  num_experts: 8
  num_experts_per_tok: 2
  moe_intermediate_size: 128
router: {aux_loss_coef: 0.01}
data: {path: null, tokenizer: bytes, seq_len: 128}
train: {steps: 200, global_batch: 28, micro_batch: 16, lr: 3e-3, warmup_steps: 10}
validation: {every: 50}
parallel: {dp: 2, tp: 4}
checkpoint: {every: 50}
output: runs/small
