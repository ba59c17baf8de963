# A Gated DeltaNet hybrid with 340M parameters that exports as transformers' Qwen3.5, for a GPU. See docs/export.md.
model:
  model_type: gated_deltanet
  hidden_size: 1024
  num_hidden_layers: 24
  num_heads: 8
  head_dim: 128
  expand_v: 1
  intermediate_size: 3008
  attn:
    layers: [3, 7, 11, 15, 19, 23]
    num_heads: 8
    num_kv_heads: 2
    norm_qk: true
    use_gate: true
  impl: fused
steps: 1000
seq_len: 2048
batch_size: 8
micro_batch_size: 8
learning_rate: 5e-4
eval_tokens: 131072
save_every: 500
