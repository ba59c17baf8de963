# A Gated DeltaNet that trains in minutes on a CPU. docs/training.md explains every key.
model:
  model_type: gated_deltanet
  hidden_size: 128
  num_hidden_layers: 2
  num_heads: 2
  head_dim: 32
  expand_v: 1
  intermediate_size: 256
steps: 300
seq_len: 128
batch_size: 16
learning_rate: 5e-3
