# OLMoE-1B-7B at full width, as two replicas that share one 80 GB GPU over NCCL. One is killed, and later comes back.
# Each replica has 34 GB of weights, gradients and optimizer state; a fifth layer would add 7.6 GB to each.
# The last checkpoint takes 23 GB of disk. See docs/gpus.md.
model:
  model_type: olmoe
  hidden_size: 2048
  num_hidden_layers: 4
  num_attention_heads: 16
  num_experts: 64
  num_experts_per_tok: 8
  moe_intermediate_size: 1024
  vocab_size: 50304
  rms_norm_eps: 1e-5
router: {aux_loss_coef: 0.01, z_loss_coef: 0.001}
# The embedded text needs no network. For your own, set data.path and data.tokenizer.
data: {path: null, tokenizer: bytes, seq_len: 4096}
train: {steps: 40, global_batch: 4, micro_batch: 1, lr: 4e-4, warmup_steps: 5, dtype: bfloat16, recompute: true}
parallel: {dp: 2, tp: 1, backend: nccl}
migration: {budget_mb: 2048}
resilience: {straggler_steps: 0}  # Ranks that share a GPU slow each other down.
faults:
  - {step: 5, rank: 1, action: kill, phase: backward}
  - {step: 7, rank: 1, action: rejoin}
output: runs/olmoe_one_gpu
