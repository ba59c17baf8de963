# transformers' Qwen3.5 at kda-340m's size, for a GPU: Gated DeltaNet, with gated softmax attention in one layer of four.
# docs/training.md explains every key.
model:
  model_type: qwen3_5_text
  hidden_size: 1024
  num_hidden_layers: 24
  full_attention_interval: 4
  linear_num_key_heads: 8
  linear_num_value_heads: 8
  linear_key_head_dim: 128
  linear_value_head_dim: 128
  num_attention_heads: 8
  num_key_value_heads: 2
  head_dim: 128
  intermediate_size: 3008
  impl: fused
steps: 1000
seq_len: 2048
batch_size: 8
micro_batch_size: 8
learning_rate: 5e-4
eval_tokens: 131072
save_every: 500
