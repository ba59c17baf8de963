# A Gated DeltaNet hybrid that exports as transformers' Qwen3.5, and trains in minutes on a CPU. See docs/export.md.
model:
  model_type: gated_deltanet
  hidden_size: 128
  num_hidden_layers: 2
  num_heads: 2
  head_dim: 32
  expand_v: 1
  intermediate_size: 256
  attn:
    layers: [1]
    num_heads: 2
    num_kv_heads: 1
    norm_qk: true
    use_gate: true
steps: 300
seq_len: 128
batch_size: 16
learning_rate: 5e-3
