# KDA with 340M parameters, for a GPU. docs/training.md explains every key.
model:
  model_type: kda
  hidden_size: 1024
  num_hidden_layers: 24
  num_heads: 8
  head_dim: 128
  expand_v: 1
  intermediate_size: 3072
  impl: fused
steps: 1000
seq_len: 2048
batch_size: 8
micro_batch_size: 8
learning_rate: 5e-4
eval_tokens: 131072
save_every: 500
