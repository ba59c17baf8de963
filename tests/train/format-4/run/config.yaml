# The config of this folder's run of fla.train.
model:
  model_type: kda
  impl: reference
  hidden_size: 8
  num_hidden_layers: 1
  num_heads: 1
  head_dim: 8
  intermediate_size: 8
  tie_word_embeddings: true
init_from: null
fork_from: parent/checkpoints/step-00000001
imports: []
data:
  sums:
    path: corpus.jsonl
    weight: 0.7
  words:
    path: words.csv
    weight: 0.3
    column: w
eval_data:
  other: other.jsonl
column: null
subset: null
split: null
revision: null
encoding: null
tokenizer: null
max_tokens: null
eval_tokens: 65536
steps: 6
seq_len: 32
batch_size: 4
micro_batch_size: null
context_parallel: 1
shard_size: null
seed: 0
optimizer: adamw
learning_rate: 0.005
schedule: cosine
warmup_steps: 2
decay_steps: null
final_lr_fraction: 0.1
weight_decay: 0.1
adam_beta1: 0.9
adam_beta2: 0.95
max_grad_norm: 1.0
balance_experts: true
precision: float32
gradient_checkpointing: false
compile: false
cuda_graphs: null
output: null
save_every: 3
keep_checkpoints: 3
eval_every: null
trackers: []
peak_tflops: null
timeout_minutes: null
