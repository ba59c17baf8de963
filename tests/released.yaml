# The public surface of 0.7.0, and what the calls in test_released.py gave there. Never write an entry again.

modules:
  fla.ops: Impl chunk_gated_delta_rule chunk_gdn chunk_kda chunk_simple_gla fused_chunk_gated_delta_rule
    fused_chunk_kda fused_chunk_simple_gla fused_recurrent_gated_delta_rule fused_recurrent_gdn
    fused_recurrent_kda fused_recurrent_simple_gla
  fla.ops.kda: chunk_kda fused_chunk_kda fused_kda_gate fused_recurrent_kda kda_gate_chunk_cumsum
    naive_chunk_kda naive_recurrent_kda
  fla.ops.kda.chunk: chunk_kda
  fla.ops.kda.fused_chunk: fused_chunk_kda
  fla.ops.kda.fused_recurrent: fused_recurrent_kda
  fla.ops.kda.naive: naive_chunk_kda naive_recurrent_kda
  fla.ops.kda.gate: fused_kda_gate kda_gate_chunk_cumsum
  fla.ops.gated_delta_rule: chunk_gated_delta_rule chunk_gdn fused_chunk_gated_delta_rule fused_gdn_gate
    fused_recurrent_gated_delta_rule fused_recurrent_gdn naive_chunk_gated_delta_rule naive_recurrent_gated_delta_rule
  fla.ops.gated_delta_rule.chunk: chunk_gated_delta_rule chunk_gdn
  fla.ops.gated_delta_rule.fused_chunk: fused_chunk_gated_delta_rule
  fla.ops.gated_delta_rule.fused_recurrent: fused_recurrent_gated_delta_rule fused_recurrent_gdn
  fla.ops.gated_delta_rule.naive: naive_chunk_gated_delta_rule naive_recurrent_gated_delta_rule
  fla.ops.gated_delta_rule.gate: fused_gdn_gate
  fla.ops.simple_gla: chunk_simple_gla fused_chunk_simple_gla fused_recurrent_simple_gla naive_recurrent_simple_gla
  fla.ops.simple_gla.chunk: chunk_simple_gla
  fla.ops.simple_gla.fused_chunk: fused_chunk_simple_gla
  fla.ops.simple_gla.fused_recurrent: fused_recurrent_simple_gla
  fla.ops.simple_gla.naive: naive_recurrent_simple_gla
  fla.ops.utils: chunk_local_cumsum prepare_chunk_indices prepare_cu_seqlens_from_mask prepare_lens_from_mask
  fla.ops.utils.cumsum: chunk_local_cumsum
  fla.ops.utils.index: prepare_chunk_indices prepare_cu_seqlens_from_mask prepare_lens_from_mask
  fla.modules: FusedRMSNormGated GatedMLP RMSNorm ShortConvolution
  fla.modules.convolution: ShortConvolution causal_conv1d causal_conv1d_update
  fla.modules.l2norm: l2norm
  fla: GatedDeltaNet GatedDeltaNetConfig GatedDeltaNetForCausalLM GatedDeltaNetModel KDAConfig
    KDAForCausalLM KDAModel KimiDeltaAttention
  fla.layers: GatedDeltaNet KimiDeltaAttention
  fla.layers.kda: KimiDeltaAttention
  fla.layers.gated_deltanet: GatedDeltaNet
  fla.layers.utils: get_unpad_data index_first_axis pad_input
  fla.models: GatedDeltaNetConfig GatedDeltaNetForCausalLM GatedDeltaNetModel KDAConfig KDAForCausalLM
    KDAModel
  fla.models.kda: KDAConfig KDAForCausalLM KDAModel
  fla.models.gated_deltanet: GatedDeltaNetConfig GatedDeltaNetForCausalLM GatedDeltaNetModel
  fla.models.utils: Cache
  fla.utils: tensor_cache
  fla.train: TrainConfig Trainer load_config
  fla.evals.perplexity: evaluate
  fla.evals.recall: main
  fla.evals.harness: main

signatures:
  chunk_gated_delta_rule: q, k, v, g, beta, scale=None, initial_state=None, output_final_state=False,
    use_qk_l2norm_in_kernel=False, use_beta_sigmoid_in_kernel=False, allow_neg_eigval=False,
    state_v_first=False, cu_seqlens=None, cu_seqlens_cpu=None, chunk_indices=None, cp_context=None,
    *, use_gate_in_kernel=False, A_log=None, dt_bias=None, chunk_size=64, return_intermediate_states=False,
    disable_recompute=False, use_graph=False, max_num_seqs=None, split_size=None, fastmath=False,
    head_first=False, transpose_state_layout=None, impl=None, **kwargs
  chunk_gdn: q, k, v, g, beta, scale=None, initial_state=None, output_final_state=False, use_qk_l2norm_in_kernel=False,
    use_beta_sigmoid_in_kernel=False, allow_neg_eigval=False, state_v_first=False, cu_seqlens=None,
    cu_seqlens_cpu=None, chunk_indices=None, cp_context=None, *, use_gate_in_kernel=False, A_log=None,
    dt_bias=None, chunk_size=64, return_intermediate_states=False, disable_recompute=False,
    use_graph=False, max_num_seqs=None, split_size=None, fastmath=False, head_first=False, transpose_state_layout=None,
    impl=None, **kwargs
  chunk_kda: q, k, v, g, beta, scale=None, initial_state=None, output_final_state=False, use_qk_l2norm_in_kernel=False,
    use_gate_in_kernel=False, use_beta_sigmoid_in_kernel=False, allow_neg_eigval=False, safe_gate=False,
    lower_bound=None, disable_recompute=False, return_intermediate_states=False, state_v_first=False,
    cu_seqlens=None, cu_seqlens_cpu=None, cp_context=None, use_graph=False, max_num_seqs=None,
    *, A_log=None, dt_bias=None, chunk_size=64, split_size=None, fastmath=False, head_first=False,
    transpose_state_layout=None, impl=None, **kwargs
  chunk_simple_gla: q, k, v, g=None, g_gamma=None, scale=None, initial_state=None, output_final_state=False,
    state_v_first=False, cu_seqlens=None, cu_seqlens_cpu=None, *, chunk_size=None, return_intermediate_states=False,
    disable_recompute=False, use_graph=False, max_num_seqs=None, split_size=None, fastmath=False,
    head_first=False, transpose_state_layout=None, impl=None, **kwargs
  fused_chunk_gated_delta_rule: q, k, v, g, beta, scale=None, initial_state=None, output_final_state=False,
    use_qk_l2norm_in_kernel=False, use_beta_sigmoid_in_kernel=False, allow_neg_eigval=False,
    state_v_first=False, cu_seqlens=None, cu_seqlens_cpu=None, chunk_indices=None, cp_context=None,
    *, use_gate_in_kernel=False, A_log=None, dt_bias=None, chunk_size=64, return_intermediate_states=False,
    disable_recompute=False, use_graph=False, max_num_seqs=None, split_size=None, fastmath=False,
    head_first=False, transpose_state_layout=None, impl=None, **kwargs
  fused_chunk_kda: q, k, v, g, beta, scale=None, initial_state=None, output_final_state=False,
    use_qk_l2norm_in_kernel=False, use_gate_in_kernel=False, use_beta_sigmoid_in_kernel=False,
    allow_neg_eigval=False, safe_gate=False, lower_bound=None, disable_recompute=False, return_intermediate_states=False,
    state_v_first=False, cu_seqlens=None, cu_seqlens_cpu=None, cp_context=None, use_graph=False,
    max_num_seqs=None, *, A_log=None, dt_bias=None, chunk_size=64, split_size=None, fastmath=False,
    head_first=False, transpose_state_layout=None, impl=None, **kwargs
  fused_chunk_simple_gla: q, k, v, g=None, g_gamma=None, scale=None, initial_state=None, output_final_state=False,
    cu_seqlens=None, *, state_v_first=False, chunk_size=None, split_size=None, fastmath=False,
    head_first=False, transpose_state_layout=None, impl=None, **kwargs
  fused_recurrent_gated_delta_rule: q, k, v, g=None, gk=None, gv=None, beta=None, scale=None,
    initial_state=None, output_final_state=False, use_qk_l2norm_in_kernel=False, use_gate_in_kernel=False,
    A_log=None, dt_bias=None, use_beta_sigmoid_in_kernel=False, allow_neg_eigval=False, state_v_first=False,
    cu_seqlens=None, *, state_indices=None, inplace_final_state=False, head_first=False, transpose_state_layout=None,
    impl=None, **kwargs
  fused_recurrent_gdn: q, k, v, g=None, gk=None, gv=None, beta=None, scale=None, initial_state=None,
    output_final_state=False, use_qk_l2norm_in_kernel=False, use_gate_in_kernel=False, A_log=None,
    dt_bias=None, use_beta_sigmoid_in_kernel=False, allow_neg_eigval=False, state_v_first=False,
    cu_seqlens=None, *, state_indices=None, inplace_final_state=False, head_first=False, transpose_state_layout=None,
    impl=None, **kwargs
  fused_recurrent_kda: q, k, v, g, beta, A_log=None, dt_bias=None, scale=None, initial_state=None,
    output_final_state=False, use_qk_l2norm_in_kernel=False, use_gate_in_kernel=False, use_beta_sigmoid_in_kernel=False,
    allow_neg_eigval=False, lower_bound=None, state_v_first=False, cu_seqlens=None, *, state_indices=None,
    inplace_final_state=False, head_first=False, transpose_state_layout=None, impl=None, **kwargs
  fused_recurrent_simple_gla: q, k, v, g=None, g_gamma=None, scale=None, initial_state=None,
    output_final_state=False, reverse=False, state_v_first=False, cu_seqlens=None, *, state_indices=None,
    inplace_final_state=False, head_first=False, transpose_state_layout=None, impl=None, **kwargs
  fused_kda_gate: g, A_log=None, dt_bias=None, lower_bound=None, output_dtype=torch.float32,
    *, head_dim=None, impl=None
  kda_gate_chunk_cumsum: g, A_log, chunk_size, *, reverse=False, scale=None, dt_bias=None, cu_seqlens=None,
    output_dtype=torch.float32, chunk_indices=None, lower_bound=None, use_graph=False, impl=None
  naive_chunk_kda: q, k, v, g, beta, scale=None, initial_state=None, output_final_state=False,
    chunk_size=64
  naive_recurrent_kda: q, k, v, g, beta, scale=None, initial_state=None, output_final_state=False
  fused_gdn_gate: g, A_log, dt_bias=None, output_dtype=torch.float32, *, impl=None
  naive_chunk_gated_delta_rule: q, k, v, g, beta, chunk_size=64, scale=None, initial_state=None,
    output_final_state=False
  naive_recurrent_gated_delta_rule: q, k, v, beta, g, scale=None, initial_state=None, output_final_state=False
  naive_recurrent_simple_gla: q, k, v, g, scale=None, initial_state=None, output_final_state=True
  chunk_local_cumsum: g, chunk_size, reverse=False, scale=None, cu_seqlens=None, output_dtype=torch.float32,
    chunk_indices=None, use_graph=False, *, head_first=False, impl=None, **kwargs
  prepare_chunk_indices: cu_seqlens, chunk_size, cu_seqlens_cpu=None
  prepare_cu_seqlens_from_mask: mask, dtype=torch.int32
  prepare_lens_from_mask: mask
  FusedRMSNormGated: hidden_size, elementwise_affine=True, eps=1e-05, activation='swish', device=None,
    dtype=None, *, impl=None
  FusedRMSNormGated.forward: x, g, residual=None, prenorm=False, residual_in_fp32=False
  GatedMLP: hidden_size, hidden_ratio=None, intermediate_size=None, hidden_act='swish', fuse_swiglu=True,
    powglu_power=3.0, *, impl=None
  GatedMLP.forward: x, **kwargs
  RMSNorm: hidden_size, elementwise_affine=True, bias=False, eps=1e-05, device=None, dtype=None,
    *, impl=None
  RMSNorm.forward: x, residual=None, prenorm=False, residual_in_fp32=False
  ShortConvolution: hidden_size, kernel_size, bias=False, activation='silu', backend='triton',
    device=None, dtype=None, *, impl=None, **kwargs
  ShortConvolution.forward: x, residual=None, mask=None, cache=None, output_final_state=False,
    cu_seqlens=None, chunk_indices=None, *, inplace=True, **kwargs
  causal_conv1d: x, weight=None, bias=None, residual=None, initial_state=None, output_final_state=False,
    activation=None, backend='triton', cu_seqlens=None, cu_seqlens_cpu=None, chunk_indices=None,
    cp_context=None, *, impl=None, **kwargs
  causal_conv1d_update: x, cache, residual=None, weight=None, bias=None, activation=None, *,
    impl=None
  l2norm: x, eps=1e-06, output_dtype=None
  GatedDeltaNet: hidden_size=2048, expand_v=2, head_dim=256, num_heads=6, num_v_heads=None,
    mode='chunk', use_gate=True, use_short_conv=True, allow_neg_eigval=False, conv_size=4, conv_bias=False,
    layer_idx=None, norm_eps=1e-05, output_gate_activation='swish', **kwargs
  GatedDeltaNet.forward: hidden_states, attention_mask=None, past_key_values=None, use_cache=False,
    output_attentions=False, **kwargs
  GatedDeltaNetForCausalLM: config
  GatedDeltaNetForCausalLM.forward: input_ids=None, attention_mask=None, inputs_embeds=None,
    past_key_values=None, labels=None, use_cache=None, output_attentions=None, output_hidden_states=None,
    return_dict=None, logits_to_keep=0, num_items_in_batch=None, *, position_ids=None, **kwargs
  GatedDeltaNetModel: config
  GatedDeltaNetModel.forward: input_ids=None, attention_mask=None, inputs_embeds=None, past_key_values=None,
    use_cache=None, output_attentions=None, output_hidden_states=None, return_dict=None, **kwargs
  KDAForCausalLM: config
  KDAForCausalLM.forward: input_ids=None, attention_mask=None, inputs_embeds=None, past_key_values=None,
    labels=None, use_cache=None, output_attentions=None, output_hidden_states=None, return_dict=None,
    logits_to_keep=0, num_items_in_batch=None, *, position_ids=None, **kwargs
  KDAModel: config
  KDAModel.forward: input_ids=None, attention_mask=None, inputs_embeds=None, past_key_values=None,
    use_cache=None, output_attentions=None, output_hidden_states=None, return_dict=None, **kwargs
  KimiDeltaAttention: hidden_size=2048, expand_v=1, head_dim=128, num_heads=16, num_v_heads=None,
    mode='chunk', use_short_conv=True, allow_neg_eigval=False, safe_gate=False, lower_bound=None,
    conv_size=4, conv_bias=False, layer_idx=None, norm_eps=1e-05, **kwargs
  KimiDeltaAttention.forward: hidden_states, attention_mask=None, past_key_values=None, use_cache=False,
    output_attentions=False, **kwargs
  get_unpad_data: attention_mask
  index_first_axis: x, indices
  pad_input: hidden_states, indices, batch_size, seq_len
  tensor_cache: fn
  Trainer: config
  load_config: path=None, /, **overrides
  evaluate: model, tokenizer, documents, piece_size=2048
  main: argv=None

keys:
  GatedDeltaNetConfig: {vocab_size: 32000, hidden_size: 2048, num_hidden_layers: 21, num_heads: 6,
    num_v_heads: null, head_dim: 256, expand_v: 2.0, use_short_conv: true, conv_size: 4, allow_neg_eigval: false,
    hidden_ratio: 4, intermediate_size: null, hidden_act: swish, norm_eps: 1.0e-06, attn: null,
    attnres_block_size: null, tie_word_embeddings: false, impl: null, attn_mode: chunk, max_position_embeddings: 2048,
    fuse_norm: true, fuse_swiglu: true, fuse_cross_entropy: true, fuse_linear_cross_entropy: false,
    use_l2warp: false, use_cache: true, initializer_range: 0.02, pad_token_id: null, bos_token_id: 1,
    eos_token_id: 2, use_gate: true, output_gate_activation: swish}
  KDAConfig: {vocab_size: 32000, hidden_size: 2048, num_hidden_layers: 24, num_heads: 16, num_v_heads: null,
    head_dim: 128, expand_v: 1.0, use_short_conv: true, conv_size: 4, allow_neg_eigval: false,
    hidden_ratio: 4, intermediate_size: null, hidden_act: swish, norm_eps: 1.0e-06, attn: null,
    attnres_block_size: null, tie_word_embeddings: false, impl: null, attn_mode: chunk, max_position_embeddings: 2048,
    fuse_norm: true, fuse_swiglu: true, fuse_cross_entropy: true, fuse_linear_cross_entropy: false,
    use_l2warp: false, use_cache: true, initializer_range: 0.02, pad_token_id: null, bos_token_id: 1,
    eos_token_id: 2, safe_gate: false, lower_bound: null}
  TrainConfig:
    model: {model_type: kda, hidden_size: 128, num_hidden_layers: 2, num_heads: 2, head_dim: 32,
      intermediate_size: 256}
    init_from: null
    data: null
    column: null
    subset: null
    split: null
    tokenizer: null
    max_tokens: null
    eval_tokens: 65536
    steps: 300
    seq_len: 128
    batch_size: 16
    micro_batch_size: null
    seed: 0
    learning_rate: 0.005
    schedule: cosine
    warmup_steps: null
    decay_steps: null
    final_lr_fraction: 0.1
    weight_decay: 0.1
    adam_beta1: 0.9
    adam_beta2: 0.95
    max_grad_norm: 1.0
    precision: null
    gradient_checkpointing: false
    compile: false
    output: null
    save_every: 1000
    keep_checkpoints: 3
    eval_every: null
    trackers: []
    peak_tflops: null

flags:
  fla.train.__main__: --data --column --subset --split --tokenizer --max-tokens --init-from
    --steps --save-every --output --tokenize-only
  fla.evals.perplexity: --data --column --subset --split --max-documents --tokenizer --dtype
    --piece-size --output
  fla.evals.recall: --models --words --length --pairs --layers --width --heads --head-size --steps
    --batch-size --learning-rate --test-examples --seed --output
  benchmarks.__main__: --cases --sides --peer --winners --tune-only --jobs --out --report

configs: gated-deltanet-1.3b gated-deltanet-340m gated-deltanet-tiny kda-1.3b kda-340m kda-hybrid-340m
  kda-tiny

results:
  chunk_gated_delta_rule: ['float32[1x5x2x6]', 10.87327, 'float32[1x2x4x6]', 24.97959]
  chunk_gdn: ['float32[1x5x2x6]', 10.87327, 'float32[1x2x4x6]', 24.97959]
  chunk_kda: ['float32[1x5x2x6]', 11.26875, 'float32[1x2x4x6]', 23.61393]
  chunk_simple_gla: ['float32[1x5x2x6]', 36.43215, 'float32[1x2x4x6]', 52.566]
  fused_chunk_gated_delta_rule: ['float32[1x5x2x6]', 10.87327, 'float32[1x2x4x6]', 24.97959]
  fused_chunk_kda: ['float32[1x5x2x6]', 11.26875, 'float32[1x2x4x6]', 23.61393]
  fused_chunk_simple_gla: ['float32[1x5x2x6]', 36.43215, 'float32[1x2x4x6]', 52.566]
  fused_recurrent_gated_delta_rule: ['float32[1x5x2x6]', 10.87327, 'float32[1x2x4x6]', 24.97959]
  fused_recurrent_gdn: ['float32[1x5x2x6]', 10.87327, 'float32[1x2x4x6]', 24.97959]
  fused_recurrent_kda: ['float32[1x5x2x6]', 11.26875, 'float32[1x2x4x6]', 23.61393]
  fused_recurrent_simple_gla: ['float32[1x5x2x6]', 35.08439, 'float32[1x2x4x6]', 52.11431]
  fused_kda_gate: ['float32[1x5x2x4]', 89.5805]
  kda_gate_chunk_cumsum: ['float32[1x5x2x4]', 81.63962]
  naive_chunk_kda: ['float32[1x5x2x6]', 24.22651, 'float32[1x2x4x6]', 47.48471]
  naive_recurrent_kda: ['float32[1x5x2x6]', 24.22651, 'float32[1x2x4x6]', 47.48471]
  fused_gdn_gate: ['float32[1x5x2]', 22.53812]
  naive_chunk_gated_delta_rule: ['float32[1x5x2x6]', 25.26126, 'float32[1x2x4x6]', 45.04845]
  naive_recurrent_gated_delta_rule: ['float32[1x5x2x6]', 25.26126, 'float32[1x2x4x6]', 45.04844]
  naive_recurrent_simple_gla: ['float32[1x5x2x6]', 36.43216, 'float32[1x2x4x6]', 52.566]
  chunk_local_cumsum: ['float32[1x5x2]', 12.43874]
  prepare_chunk_indices: ['int64[3x2]', 4.206774]
  prepare_cu_seqlens_from_mask: ['int32[2]', 4.306166]
  prepare_lens_from_mask: ['int32[1]', 7.295698]
  FusedRMSNormGated: ['float32[1x5x8]', 13.27467, 'float32[1x5x8]', 63.30974]
  GatedMLP: ['float32[1x5x8]', 41.51029]
  RMSNorm: ['float32[1x5x8]', 38.94287, 'float32[1x5x8]', 63.30974]
  ShortConvolution: ['float32[1x5x8]', 55.28387, 'float32[1x8x3]', 17.29527]
  causal_conv1d: ['float32[1x5x8]', 59.89349, 'float32[1x8x3]', 32.02544]
  causal_conv1d_update: ['float32[1x8]', 11.70189, 'float32[1x8x3]', 33.08492]
  l2norm: ['float32[1x5x8]', 25.42902]
  GatedDeltaNet: ['float32[1x5x8]', 3.876123, null, null]
  GatedDeltaNetForCausalLM: ['float32[]', 5.779367, 'float32[1x2x257]', 301.134, Cache, 'float32[1x5x8]',
    23.44661, 'float32[1x5x8]', 22.80752]
  GatedDeltaNetModel: ['float32[1x5x8]', 19.65211, Cache, 'float32[1x5x8]', 22.08416, 'float32[1x5x8]',
    19.65211]
  KDAForCausalLM: ['float32[]', 5.920979, 'float32[1x2x257]', 324.8142, Cache, 'float32[1x5x8]',
    23.44661, 'float32[1x5x8]', 25.98393]
  KDAModel: ['float32[1x5x8]', 19.33061, Cache, 'float32[1x5x8]', 22.08416, 'float32[1x5x8]',
    19.33061]
  KimiDeltaAttention: ['float32[1x5x8]', 2.654768, null, null]
  get_unpad_data: ['int64[4]', 16.67574, 'int32[2]', 4.306166, 4]
  index_first_axis: ['float32[2x8]', 26.24197]
  pad_input: ['float32[2x3x8]', 21.39405]
  evaluate: [1, 5, 5, 5.553741, 258.2016, 8.012354, 1, 1, 1, 5.466242, 2, 3, 2, 5.191355, 4,
    7, 2, 5.959876]
