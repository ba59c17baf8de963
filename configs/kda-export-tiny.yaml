# A KDA hybrid that exports as transformers' Kimi Linear, and trains in minutes on a CPU. See docs/export.md.
model:
  model_type: kda
  hidden_size: 128
  num_hidden_layers: 2
  num_heads: 2
  head_dim: 32
  gate_bias: false
  intermediate_size: 256
  attn:
    layers: [1]
    num_heads: 2
    rope_theta: null
steps: 300
seq_len: 128
batch_size: 16
learning_rate: 5e-3
