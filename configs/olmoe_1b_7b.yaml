# The sizes of OLMoE-1B-7B, from Ai2's published config.json, for `nonuniform plan` and `simulate`.
# The job's settings are an example, not Ai2's.
model:
  model_type: olmoe
  hidden_size: 2048
  num_hidden_layers: 16
  num_attention_heads: 16
  vocab_size: 50304
  intermediate_size: 1024
  moe_intermediate_size: 1024
  num_experts: 64
  num_experts_per_tok: 8
  rms_norm_eps: 1e-5
  pad_token_id: 1
router: {aux_loss_coef: 0.01, z_loss_coef: 0.001}
data: {seq_len: 4096}
train: {global_batch: 1024, micro_batch: 1, dtype: bfloat16}
parallel: {dp: 8, tp: 4}
output: runs/olmoe-1b-7b
