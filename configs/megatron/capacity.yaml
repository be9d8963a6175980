# Dropout, a balance loss over each micro-batch, and a capacity factor. The last two depend on the layout.
model:
  model_type: mixtral
  hidden_size: 96
  num_hidden_layers: 2
  num_attention_heads: 12
  num_key_value_heads: 4
  moe_intermediate_size: 96
  num_experts: 8
  num_experts_per_tok: 2
megatron:
  hidden_dropout: 0.1
  attention_dropout: 0.1
  moe_router_load_balancing_type: aux_loss
  moe_expert_capacity_factor: 1.25
data: {seq_len: 64}
train: {steps: 60, global_batch: 18, micro_batch: 12, lr: 3e-3, warmup_steps: 5}
parallel: {dp: 2, tp: 2}
output: runs/megatron-capacity
