"""Our loop of `generate`, against transformers' own. Without a GPU, nothing is captured."""

import copy
import sys

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import GenerationMixin, LogitsProcessorList, StaticCache, StoppingCriteriaList

import fla
from fla.data.tokenizer import byte_tokenizer
from fla.layers import slots
from fla.layers.cache import RecurrentCacheLayer
from fla.models.decoding import batch, graphs, stepper
from fla.models.patching.experts import with_quick_experts
from fla.modules.backend import kernels
from tests.layers.common import assert_agree
from tests.models.common import VARIANTS, greedy_by_full_passes, pad, tiny_model, tokens
from tests.models.patching.common import MODELS, pair

WHOLE = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
STOCK = {"custom_generate": GenerationMixin._sample, "disable_compile": True}
SPARSE = "glm5_next_text", "qwen4_text", "qwen4_exp_text", "qwen4_moe_text"
QUICK = *VARIANTS, "qwen3_5_text", "kimi_linear"
KINDS = [
    pytest.param(x, marks=[] if x in QUICK else [pytest.mark.slow]) for x in (*VARIANTS, *MODELS) if x not in SPARSE
]
TWO = pytest.mark.parametrize("kind", ["kda-hybrid", "qwen3_5_text"])


def build(kind, device, **overrides):
    if kind in VARIANTS:
        return tiny_model(kind, device, **overrides)
    return pair(kind, device, **overrides)[0]


@pytest.fixture
def steps(monkeypatch, device):
    """The rows of each step that our loop takes."""
    if device.type == "cpu":  # Only the steps are interpreted, and in few programs.
        monkeypatch.setattr(stepper, "runs_kernels", lambda *_: True)
        monkeypatch.setattr(sys.modules[kernels().attention_step.__module__], "MOST_SHARES", 2)
    taken, step = [], graphs.Graphs.step
    monkeypatch.setattr(graphs.Graphs, "step", lambda *args: taken.append(len(args[-1])) or step(*args))
    return taken


def prompts(device, lengths=(9, 5), side="left"):
    ids, mask = pad([tokens(device, 1, length, length)[0] for length in lengths], max(lengths), side)
    return {"input_ids": ids, "attention_mask": mask, "pad_token_id": 0}


def cache_of(output):
    return output.get("cache") or output["past_key_values"]


def tensors_in(cache):
    for layer in cache.layers:
        if isinstance(layer, RecurrentCacheLayer):
            yield from layer.state.tensors()
        elif hasattr(layer, "conv_states"):
            yield from (layer.conv_states[0], layer.recurrent_states[0])
        else:
            yield from (layer.keys, layer.values)


def assert_as_stock(model, steps, **call):
    steps.clear()
    torch.manual_seed(0)
    ours, count = model.generate(**copy.deepcopy(call), **WHOLE), len(steps)
    torch.manual_seed(0)
    stock = model.generate(**copy.deepcopy(call) | STOCK, **WHOLE)
    assert len(steps) == count >= len(stock.logits) - 1
    assert torch.equal(ours.sequences, stock.sequences)
    assert_agree(torch.stack(ours.logits), torch.stack(stock.logits))
    assert_agree(torch.stack(ours.scores).softmax(2), torch.stack(stock.scores).softmax(2))
    assert type(cache_of(ours)) is type(cache_of(stock))
    assert cache_of(ours).get_seq_length() == cache_of(stock).get_seq_length()
    for mine, theirs in zip(tensors_in(cache_of(ours)), tensors_in(cache_of(stock)), strict=True):
        assert_agree(mine, theirs)
    return ours


@pytest.mark.parametrize("kind", KINDS)
def test_tokens_scores_and_cache_are_the_stock_loops(kind, device, steps, monkeypatch):
    monkeypatch.setattr(slots, "SPARE_KEYS", 3)
    assert_as_stock(build(kind, device), steps, **prompts(device), max_new_tokens=7 if device.type == "cpu" else 30)


def test_what_trl_sets_leaves_our_loop(device, steps):
    add_fused_lm_head = pytest.importorskip("trl.trainer.utils").add_fused_lm_head
    add_fused_lm_head(model := build("qwen3_5_text", device))
    assert_as_stock(model, steps, input_ids=tokens(device, 1, 3), disable_compile=True, max_new_tokens=2)


@TWO
def test_a_model_whose_last_layers_are_cut_off(kind, device, steps):
    types = {} if kind in VARIANTS else {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
    model, ids = build(kind, device, num_hidden_layers=3, **types), tokens(device, 1, 3)
    model.model.layers = model.model.layers[:2]
    assert torch.equal(model.generate(ids, max_new_tokens=3), greedy_by_full_passes(model, ids, 3)) and steps == [1, 1]


def test_a_mask_that_does_not_fit_the_cache_gets_the_stock_loop(device, steps):
    model = build("qwen3_5_text", device)
    cache = cache_of(model.generate(**prompts(device), max_new_tokens=1, **WHOLE))
    mask = torch.nn.functional.pad(prompts(device)["attention_mask"], (0, 3), value=1)
    model.generate(tokens(device, 2, 2), attention_mask=mask, past_key_values=cache, max_new_tokens=2)
    assert cache.get_seq_length() == 12 and not steps


def test_routed_experts(device, steps):
    model = build("qwen3_5_moe_text", device, num_experts=16, num_experts_per_tok=2)
    first = assert_as_stock(model, steps, input_ids=tokens(device, 2, 3), max_new_tokens=3)
    model.config.output_router_logits = True  # As after training with the auxiliary loss
    assert torch.equal(model.generate(tokens(device, 2, 3), max_new_tokens=2), first.sequences[:, :5])
    assert with_quick_experts(mlp := model.model.layers[0].mlp) is not mlp


@TWO
def test_one_row_goes_on_from_its_cache(kind, device, steps):
    model = build(kind, device)
    first = assert_as_stock(model, steps, input_ids=tokens(device, 1, 1), max_new_tokens=3)
    ids = torch.cat([first.sequences, tokens(device, 1, 2)], 1)
    assert_as_stock(model, steps, input_ids=ids, past_key_values=cache_of(first), max_new_tokens=3)


@TWO
def test_padding_on_the_right_and_embeddings(kind, device, steps):
    model, call = build(kind, device), prompts(device, side="right")
    embeds = model.get_input_embeddings()(call.pop("input_ids")).detach()
    assert_as_stock(model, steps, inputs_embeds=embeds, **call, max_new_tokens=4)


@TWO
def test_a_static_cache_is_filled(kind, device, steps):
    model = build(kind, device)
    assert_as_stock(model, steps, **prompts(device), past_key_values=StaticCache(model.config, 11), max_new_tokens=3)
    with pytest.raises(ValueError, match="12 tokens exceed the static cache"):
        model.generate(**prompts(device), past_key_values=StaticCache(model.config, 11), max_new_tokens=4)


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 7, "top_p": 0.8, "temperature": 1.7, "min_new_tokens": 3, "eos_token_id": 1},
        {"top_k": 0, "top_p": 0.6, "repetition_penalty": 1.3, "min_p": 0.05},
        {"top_k": 9, "typical_p": 0.7, "no_repeat_ngram_size": 1, "renormalize_logits": True},
    ],
)
def test_a_seed_draws_the_stock_loops_tokens(options, device, steps):
    assert_as_stock(build("gdn", device), steps, **prompts(device), do_sample=True, max_new_tokens=4, **options)


@TWO
def test_the_samples_of_a_prompt_share_its_pass(kind, device, steps, monkeypatch):
    model, sizes = build(kind, device), []
    prefill = type(model)._prefill
    monkeypatch.setattr(type(model), "_prefill", lambda *x, **y: sizes.append(len(x[1])) or prefill(*x, **y))
    assert_as_stock(model, steps, **prompts(device), do_sample=True, num_return_sequences=2, max_new_tokens=3)
    assert sizes == [2, 4]


@TWO
def test_finished_rows_leave_with_their_last_token_cached(kind, device, steps, monkeypatch):
    monkeypatch.setattr(batch, "WORTH_SHRINKING", 1)
    model, call = build(kind, device), prompts(device, (4, 6, 5))

    def end_at(ids, scores):
        scores[:, 1] = torch.where(torch.tensor([7, 11, 8], device=device) == ids.shape[1], 1e3, -1e3)
        return scores

    call |= {"eos_token_id": 1, "max_new_tokens": 9, "logits_processor": LogitsProcessorList([end_at])} | WHOLE
    ours, stock = model.generate(**call), model.generate(**call, **STOCK)
    assert torch.equal(ours.sequences, stock.sequences) and steps == [4, 4, 4, 1, 1, 1]
    assert cache_of(ours).get_seq_length() == cache_of(stock).get_seq_length() == 11
    for row, (first, last) in enumerate([(2, 8), (0, 11), (1, 9)]):
        with torch.no_grad():
            alone = cache_of(model(ours.sequences[row : row + 1, first:last], use_cache=True))
        for mine, theirs in zip(tensors_in(cache_of(ours)), tensors_in(alone), strict=True):
            assert_agree(mine[row] if mine[row].shape == theirs[0].shape else mine[row, :, first:last], theirs[0])


@TWO
def test_lora_and_its_updates(kind, device, steps):
    config = LoraConfig(task_type="CAUSAL_LM", r=4, target_modules="all-linear", init_lora_weights=False)
    model = get_peft_model(build(kind, device), config).eval()
    before = assert_as_stock(model, steps, **prompts(device), max_new_tokens=3)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(1.5 if parameter.requires_grad else 1)
    after = assert_as_stock(model, steps, **prompts(device), max_new_tokens=3)
    assert not torch.allclose(before.logits[1], after.logits[1])
    with model.disable_adapter():
        assert_as_stock(model, steps, input_ids=tokens(device, 1, 3), max_new_tokens=3)


class Gate(nn.Linear):
    def forward(self, x):
        return super().forward(x).sigmoid()


class Decay(nn.Linear):
    def forward(self, x):
        return -super().forward(x).float().sigmoid()


def test_replaced_gates_and_norms(device, steps):
    model = build("kda", device)
    first, second = (block.attn for block in model.model.layers)
    first.replace_gates(g=Decay(64, 64), b=Gate(64, 64), w=Gate(64, 64))
    second.replace_gates(beta=Gate(64, 2))
    second.o_norm.__class__ = type("OwnNorm", (type(second.o_norm),), {})
    model.model.layers[1].attn_norm, model.model.layers[0].mlp = nn.LayerNorm(64), nn.Linear(64, 64)
    assert_as_stock(model.to(device), steps, **prompts(device), max_new_tokens=6)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gdn", {"use_short_conv": False, "use_gate": False, "head_dim": 24, "expand_v": 1.5, "num_v_heads": 4}),
        (
            "kda",
            {
                "conv_size": 3,
                "lower_bound": -3.0,
                "allow_neg_eigval": True,
                "attn": {"layers": [1], "num_heads": 4, "num_kv_heads": 1, "norm_qk": True, "use_gate": True},
            },
        ),
    ],
)
def test_the_layers_options(kind, options, device, steps):
    assert_as_stock(build(kind, device, **options), steps, **prompts(device), max_new_tokens=6)


class Collector(list):
    put = list.append

    def end(self):
        self.append(None)


def test_a_streamer_and_stop_strings(device, steps):
    model, tokenizer, ids = build("gdn", device, vocab_size=257), byte_tokenizer(), tokens(device, 1, 5)
    letters = {"suppress_tokens": [x for x in range(257) if not tokenizer.decode([x]).isalpha()], "max_new_tokens": 6}
    whole, streamer = model.generate(ids, **letters, **STOCK), Collector()
    stop = {"stop_strings": tokenizer.decode(whole[0, 6:8]), "tokenizer": tokenizer}
    stopped = model.generate(ids, **letters, **stop, streamer=streamer)
    assert torch.equal(stopped, whole[:, :8]) and len(steps) == 3
    assert streamer[-1] is None and torch.cat([x.flatten() for x in streamer[:-1]]).tolist() == stopped[0].tolist()


def test_an_interrupted_call_leaves_a_whole_cache(device, steps):
    model, ids, cache = build("gdn-hybrid", device), tokens(device, 1, 4), fla.models.utils.Cache()

    def interrupt(ids, scores):
        if ids.shape[1] == 7:
            raise KeyboardInterrupt
        return torch.zeros(1, dtype=torch.bool, device=device)

    with pytest.raises(KeyboardInterrupt):
        model.generate(
            ids, past_key_values=cache, max_new_tokens=9, stopping_criteria=StoppingCriteriaList([interrupt])
        )
    expected = cache_of(model.generate(ids, max_new_tokens=3, **WHOLE, **STOCK))
    for mine, theirs in zip(tensors_in(cache), tensors_in(expected), strict=True):
        assert_agree(mine, theirs)


@TWO
def test_the_stock_loop_takes_what_a_step_would_skip(kind, device, steps):
    model, ids, calls = build(kind, device), tokens(device, 1, 4), []
    expected = model.generate(ids, max_new_tokens=2)
    steps.clear()
    states = model.generate(ids, max_new_tokens=2, output_hidden_states=True, **WHOLE)
    assert torch.equal(states.sequences, expected) and len(states.hidden_states) == 2
    assert model.generate(ids, max_new_tokens=2, num_beams=2).shape == (1, 6)
    hook = model.model.layers[1].mlp.register_forward_hook(lambda *_: calls.append(1))
    assert torch.equal(model.generate(ids, max_new_tokens=2), expected)
    assert len(calls) == 2 and not steps
    hook.remove()
    assert torch.equal(model.generate(ids, max_new_tokens=2), expected) and steps == [1]
    model.model.layers[0].mlp.compile(backend="eager")
    assert torch.equal(model.generate(ids, max_new_tokens=2), expected) and steps == [1]
