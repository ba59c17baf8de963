# transformers' Qwen3.5 at kda-tiny's size: a Gated DeltaNet layer and a softmax one. docs/training.md explains every key.
model:
  model_type: qwen3_5_text
  hidden_size: 128
  num_hidden_layers: 2
  full_attention_interval: 2
  linear_num_key_heads: 2
  linear_num_value_heads: 2
  linear_key_head_dim: 32
  linear_value_head_dim: 32
  num_attention_heads: 2
  num_key_value_heads: 1
  head_dim: 32
  intermediate_size: 280
steps: 300
seq_len: 128
batch_size: 16
learning_rate: 5e-3
