# A Llama of kda-tiny's size, as a baseline. docs/training.md explains every key.
model:
  model_type: llama
  hidden_size: 128
  num_hidden_layers: 2
  num_attention_heads: 2
  head_dim: 32
  intermediate_size: 296
steps: 300
seq_len: 128
batch_size: 16
learning_rate: 5e-3
