# A Llama of kda-340m's size, as a baseline, for a GPU. docs/training.md explains every key.
model:
  model_type: llama
  hidden_size: 1024
  num_hidden_layers: 24
  num_attention_heads: 8
  intermediate_size: 3200
  impl: fused
steps: 1000
seq_len: 2048
batch_size: 8
micro_batch_size: 8
learning_rate: 5e-4
eval_tokens: 131072
save_every: 500
compile: true  # It fuses what our kernels fuse in the other models.
