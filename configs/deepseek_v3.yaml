# The sizes of DeepSeek-V3, from DeepSeek's published config.json, for `nonuniform plan` and `simulate`.
# Its multi-token prediction layer is left out. The job's settings are an example, not DeepSeek's.
model:
  model_type: deepseek_v3
  hidden_size: 7168
  num_hidden_layers: 61
  vocab_size: 129280
  num_attention_heads: 128
  q_lora_rank: 1536
  kv_lora_rank: 512
  qk_nope_head_dim: 128
  qk_rope_head_dim: 64
  v_head_dim: 128
  mlp_only_layers: [0, 1, 2]
  intermediate_size: 18432
  num_experts: 256
  num_experts_per_tok: 8
  moe_intermediate_size: 2048
  shared_expert_intermediate_size: 2048
  n_group: 8
  topk_group: 4
  routed_scaling_factor: 2.5
  rope_scaling: {rope_type: yarn, factor: 40, original_max_position_embeddings: 4096, mscale: 1, mscale_all_dim: 1}
router: {aux_loss_coef: 0.0001, bias_update_rate: 0.001}
data: {seq_len: 4096}
train: {global_batch: 15360, micro_batch: 1, dtype: bfloat16, recompute: true}
parallel: {dp: 256, tp: 8, ep: 128, shard_optimizer: true, spare_experts: 0}
output: runs/deepseek-v3
