# DeepSeek-V3 on 128 GB200 NVL72 racks, with an expert group in each rack.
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
data: {seq_len: 4096}
train:
  global_batch: 18432           # 75M tokens
  micro_batch: 1
  gradient_bytes: 2
cluster: {gpus: 9216, hardware: gb200_nvl72}
parallel: {tp: 1, pp: 4, ep: 72, interleave: 4, overlap: true, shard_optimizer: true}
failures: {failed_fraction: 0.004}
power: {max_power: 1.3, domain_budget: 1.3}
