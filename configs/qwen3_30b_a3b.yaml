# The sizes of Qwen3-30B-A3B, from its published config.json, for `nonuniform plan` and `simulate`.
model:
  model_type: qwen3_moe
  hidden_size: 2048
  num_hidden_layers: 48
  num_attention_heads: 32
  num_key_value_heads: 4
  head_dim: 128
  vocab_size: 151936
  intermediate_size: 6144
  moe_intermediate_size: 768
  num_experts: 128
  num_experts_per_tok: 8
  norm_topk_prob: true
  rope_theta: 1000000
data: {seq_len: 4096}
train: {global_batch: 8192, micro_batch: 1, dtype: bfloat16}
parallel: {dp: 8, tp: 8}
output: runs/qwen3-30b-a3b
