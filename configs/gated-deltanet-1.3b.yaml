# Gated DeltaNet with 1.3B parameters, for a GPU. docs/training.md explains every key.
model:
  model_type: gated_deltanet
  hidden_size: 2048
  num_hidden_layers: 24
  num_heads: 16
  head_dim: 128
  expand_v: 1
  intermediate_size: 5376
  impl: fused
steps: 1000
seq_len: 2048
batch_size: 16
micro_batch_size: 2
learning_rate: 3e-4
eval_tokens: 131072
save_every: 500
