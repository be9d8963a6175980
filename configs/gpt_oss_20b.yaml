# The sizes of gpt-oss-20b, from OpenAI's published config.json, for `nonuniform plan` and `simulate`.
# The job's settings are an example, not OpenAI's.
model:
  model_type: gpt_oss
  hidden_size: 2880
  num_hidden_layers: 24
  num_attention_heads: 64
  num_key_value_heads: 8
  head_dim: 64
  vocab_size: 201088
  intermediate_size: 2880
  moe_intermediate_size: 2880
  num_experts: 32
  num_experts_per_tok: 4
  sliding_window: 128
  rms_norm_eps: 1e-5
  rope_theta: 150000
  rope_scaling: {rope_type: yarn, factor: 32, original_max_position_embeddings: 4096, truncate: false}
  pad_token_id: 199999
data: {seq_len: 4096}
train: {global_batch: 1024, micro_batch: 1, dtype: bfloat16}
parallel: {dp: 8, tp: 8, shard_optimizer: true}
output: runs/gpt-oss-20b
