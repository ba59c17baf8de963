# A KDA hybrid with 100M parameters that exports as transformers' Kimi Linear, for a GPU. Its width, heads and norm_eps
# are those that vLLM and SGLang assume. See docs/export.md.
model:
  model_type: kda
  hidden_size: 512
  num_hidden_layers: 24
  num_heads: 4
  head_dim: 128
  gate_bias: false
  norm_eps: 1e-5
  initializer_range: 0.028
  intermediate_size: 1920
  attn:
    layers: [3, 7, 11, 15, 19, 23]
    num_heads: 4
    rope_theta: null
  impl: fused
steps: 1000
seq_len: 2048
batch_size: 8
micro_batch_size: 8
learning_rate: 5e-4
eval_tokens: 131072
save_every: 500
