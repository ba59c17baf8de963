import copy

import pytest
import torch
from peft import PromptTuningConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import CompileConfig, DynamicCache, PreTrainedTokenizerFast, StaticCache, pipeline

from fla.data.tokenizer import byte_tokenizer
from fla.models import generation
from fla.models.utils import Cache
from tests.layers.common import assert_agree
from tests.models.common import greedy_by_full_passes, pad, tiny_model, tokens

STATIC = {"cache_implementation": "static", "disable_compile": True}
WITH_CACHE = {"return_dict_in_generate": True}


def test_greedy_with_any_fresh_cache(model, device):
    ids = tokens(device, 2, 12)
    expected = greedy_by_full_passes(model, ids, 8)
    for cache in (None, Cache(), DynamicCache(), DynamicCache(config=model.config), StaticCache(model.config, 30)):
        assert torch.equal(model.generate(ids, max_new_tokens=8, past_key_values=cache, disable_compile=True), expected)
    assert torch.equal(model.generate(ids, max_new_tokens=8, use_cache=False), expected)
    embeds = model.get_input_embeddings()(ids)
    assert torch.equal(model.generate(inputs_embeds=embeds, max_new_tokens=8), expected[:, 12:])


def test_sampling_several_sequences(model, device):
    def sample(**options):
        torch.manual_seed(1)
        return model.generate(tokens(device, 2, 8), max_new_tokens=6, do_sample=True, num_return_sequences=3, **options)

    sampled = sample()
    assert len(sampled.unique(dim=0)) == 6
    assert torch.equal(sampled, sample(use_cache=False))


@pytest.mark.parametrize("options", [{}, STATIC], ids=["dynamic", "static"])
def test_beam_search_moves_the_states(model, device, options):
    beams = {"num_beams": 3, "num_return_sequences": 2, "max_new_tokens": 10, "output_scores": True} | WITH_CACHE
    ids = tokens(device, 2, 8)
    cached, plain = model.generate(ids, **beams, **options), model.generate(ids, **beams, use_cache=False)
    assert torch.equal(cached.sequences, plain.sequences)
    assert_agree(cached.sequences_scores, plain.sequences_scores)


@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_batch_generates_as_its_rows_alone(model, device, side):
    rows = [tokens(device, 1, length, seed=length)[0] for length in (14, 9, 11)]
    ids, mask = pad(rows, 14, side)
    expected = torch.cat([greedy_by_full_passes(model, row[None], 6)[:, -6:] for row in rows])
    for options in ({}, STATIC, {"use_cache": False}, {"prefill_chunk_size": 4}):
        assert torch.equal(model.generate(ids, attention_mask=mask, max_new_tokens=6, **options)[:, 14:], expected)


@pytest.mark.parametrize("options", [STATIC, {"prefill_chunk_size": 16}, STATIC | {"prefill_chunk_size": 16}])
def test_static_shapes_and_pieces(model, device, options):
    ids, mask = pad([tokens(device, 1, 49)[0], tokens(device, 1, 20, seed=1)[0]], 49, "left")
    embeds = model.get_input_embeddings()(ids[:1])
    for inputs in ({"input_ids": ids, "attention_mask": mask}, {"input_ids": ids[:1]}, {"inputs_embeds": embeds}):
        expected = model.generate(**inputs, max_new_tokens=8)
        assert torch.equal(model.generate(**inputs, max_new_tokens=8, **options), expected)


def test_static_cache_is_reused_after_a_reset(model, device):
    cache = StaticCache(model.config, 30)
    for seed in range(2):
        ids = tokens(device, 2, 12, seed)
        generated = model.generate(ids, max_new_tokens=5, past_key_values=cache, disable_compile=True)
        assert torch.equal(generated, model.generate(ids, max_new_tokens=5))
        assert cache.get_seq_length() == 16
        cache.reset()


def test_static_cache_compiles_whole(model, device, fresh_compiler):
    backend = {} if device.type == "cuda" else {"backend": "eager", "mode": None}
    config = CompileConfig(fullgraph=True, **backend)
    config._compile_all_devices = True
    ids, mask = pad([tokens(device, 1, 16)[0], tokens(device, 1, 9, seed=1)[0]], 16, "left")
    options = {"attention_mask": mask, "max_new_tokens": 6, "prefill_chunk_size": 8}
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    compiled = model.generate(ids, cache_implementation="static", compile_config=config, **options)
    assert torch.equal(compiled, model.generate(ids, **options))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] - graphs == 1


def test_a_pure_model_reads_a_long_prompt_in_pieces(model, device, monkeypatch):
    ids, lengths = tokens(device, 2, 150), []
    expected = model.generate(ids, max_new_tokens=2)
    monkeypatch.setattr(generation, "TOKENS_AT_ONCE", 128)
    model.model.embeddings.register_forward_hook(lambda _, inputs, output: lengths.append(output.shape[1]))
    assert torch.equal(model.generate(ids, max_new_tokens=2), expected)
    assert lengths == ([150, 1] if model.config.attn else [64, 64, 22, 1])


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["kda", "gdn"])
def test_a_million_tokens(name, device):
    model, peaks = tiny_model(name, device), []
    for length in (2**17, 2**20):
        ids = tokens(device, 1, length)
        torch.cuda.reset_peak_memory_stats()
        logits = model.generate(ids, max_new_tokens=2, output_logits=True, **WITH_CACHE).logits[0]
        peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[1] - peaks[0] < 4 * ids.nbytes  # The ids, and generate's copies of them
    with torch.no_grad():
        assert_agree(logits, model(ids, logits_to_keep=1).logits[:, 0])


@pytest.mark.gpu
def test_offloaded_cache(variant, device):
    model = tiny_model(variant, device, num_hidden_layers=4, attn={"layers": [0, 2], "num_heads": 2})
    ids = tokens(device, 2, 12)
    offloaded = model.generate(ids, max_new_tokens=8, cache_implementation="offloaded")
    assert torch.equal(offloaded, model.generate(ids, max_new_tokens=8))


def test_continuing_from_a_returned_cache(model, device):
    first = model.generate(tokens(device, 1, 12), max_new_tokens=4, **WITH_CACHE)
    assert isinstance(first.past_key_values, Cache) and first.past_key_values.get_seq_length() == 15
    for seed, options in enumerate([{}, {"prefill_chunk_size": 4}, {"prompt_lookup_num_tokens": 3}]):
        ids = torch.cat([first.sequences, tokens(device, 1, 5, seed)], dim=1)
        cache = copy.deepcopy(first.past_key_values)
        continued = model.generate(ids, max_new_tokens=6, past_key_values=cache, **options)
        assert torch.equal(continued, greedy_by_full_passes(model, ids, 6))


@pytest.mark.parametrize("options", [{}, {"prefill_chunk_size": 4}], ids=["whole", "pieces"])
@torch.no_grad()
def test_a_prompt_must_go_beyond_its_cache(model, device, options):
    ids = tokens(device, 1, 12)
    cache = model(ids[:, :7]).past_key_values
    for inputs in ({"input_ids": ids[:, :7]}, {"inputs_embeds": model.get_input_embeddings()(ids[:, :7])}):
        with pytest.raises(ValueError, match="leaves nothing of a prompt"):
            model.generate(**inputs, max_new_tokens=4, past_key_values=cache, **options)
    only_new = model.generate(
        ids[:, 7:], attention_mask=torch.ones_like(ids), max_new_tokens=4, past_key_values=cache, **options
    )
    assert torch.equal(only_new[:, 5:], greedy_by_full_passes(model, ids, 4)[:, 12:])


@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"num_beams": 2}, STATIC])
def test_an_empty_prompt_is_named(options, device):
    model, ids = tiny_model("gdn-hybrid", device, pad_token_id=0), tokens(device, 2, 4)
    mask = torch.tensor([[0, 1, 1, 1], [0, 0, 0, 0]], device=device)
    for message, inputs in (
        ("the prompt is empty", {"input_ids": ids[:1, :0]}),
        ("the prompt is empty", {"input_ids": ids[:, :0], "attention_mask": mask[:, :0]}),
        ("the prompt is empty", {"inputs_embeds": torch.ones(2, 0, 64, device=device)}),
        ("nothing but padding", {"input_ids": ids[1:], "attention_mask": mask[1:]}),
        ("empty batch", {"input_ids": ids[:0]}),
    ):
        with pytest.raises(ValueError, match=message):
            model.generate(**inputs, max_new_tokens=2, **options)
    from_the_start = greedy_by_full_passes(model, torch.tensor([[model.config.bos_token_id]], device=device), 2)
    assert torch.equal(model.generate(max_new_tokens=2), from_the_start)


def test_a_row_of_padding_may_fill_the_batch(model, device):
    ids, mask = tokens(device, 2, 4), torch.tensor([[1, 1, 1, 1], [0, 0, 0, 0]], device=device)
    with pytest.warns(UserWarning, match="prompt 1 is empty"):
        output = model.generate(ids, attention_mask=mask, max_new_tokens=2)
    assert torch.equal(output[:1], greedy_by_full_passes(model, ids[:1], 2))


def test_speculation_refuses_embeddings(model, device):
    ids = tokens(device, 1, 6).repeat(1, 2)
    with pytest.raises(ValueError, match="not inputs_embeds"):
        model.generate(
            ids, inputs_embeds=model.get_input_embeddings()(ids), max_new_tokens=4, prompt_lookup_num_tokens=3
        )


@pytest.mark.parametrize("make_cache", [lambda: None, Cache, DynamicCache], ids=["none", "ours", "default"])
def test_assistant_model_gives_the_greedy_result(model, variant, device, make_cache, monkeypatch):
    # A noisy copy, so that drafts are accepted in part.
    assistant = tiny_model(variant, device)
    with torch.no_grad():
        assistant.lm_head.weight.add_(0.04 * torch.randn(100, 64).to(device))
    assistant.generation_config.update(num_assistant_tokens=5, assistant_confidence_threshold=0.0)
    crops, crop = [], DynamicCache.crop
    monkeypatch.setattr(DynamicCache, "crop", lambda cache, count: (crops.append(int(count)), crop(cache, count)))

    ids = tokens(device, 1, 12)
    options = {"max_new_tokens": 30, "output_logits": True} | WITH_CACHE
    assisted = model.generate(ids, assistant_model=assistant, past_key_values=make_cache(), **options)
    plain = model.generate(ids, **options)
    assert torch.equal(assisted.sequences, plain.sequences)
    assert_agree(torch.stack(assisted.logits), torch.stack(plain.logits))
    assert any(-5 < count < 0 for count in crops)
    assert not any(getattr(layer, "record_past", False) for layer in assisted.past_key_values.layers)


def test_early_exit_drafts_with_the_first_blocks(model, device):
    ids, calls = tokens(device, 1, 12), []
    expected = model.generate(ids, max_new_tokens=12)
    for index, block in enumerate(model.model.layers):
        block.register_forward_hook(lambda *_, index=index: calls.append(index))
    assert torch.equal(model.generate(ids, max_new_tokens=12, assistant_early_exit=1), expected)
    assert calls.count(0) > calls.count(1)


@pytest.mark.parametrize("side", ["left", "right"])
def test_prompt_lookup_gives_the_greedy_result(model, device, side):
    # Every token occurs in the prompt, so there is a draft at every step.
    prompt = torch.randperm(100, generator=torch.Generator().manual_seed(0)).to(device)
    ids, mask = pad([prompt], 103, side)
    generated = model.generate(ids, attention_mask=mask, max_new_tokens=12, prompt_lookup_num_tokens=4)
    assert torch.equal(generated[:, 103:], model.generate(prompt[None], max_new_tokens=12)[:, 100:])


def test_text_generation_pipeline(model, device, tmp_path):
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(100)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", padding_side="left")
    tokenizer.save_pretrained(tmp_path)
    model.save_pretrained(tmp_path)
    prompts = ["w5 w6 w7 w8 w9", "w40 w41"]
    generate = pipeline("text-generation", str(tmp_path), device=device)
    results = generate(prompts, max_new_tokens=5, do_sample=False, batch_size=2, return_full_text=False)
    for prompt, (result,) in zip(prompts, results, strict=True):
        expected = greedy_by_full_passes(model, torch.tensor([tokenizer.encode(prompt)], device=device), 5)
        assert result["generated_text"].split() == tokenizer.decode(expected[0, -5:], skip_special_tokens=True).split()


def test_prompt_tuning_loses_no_token(device, monkeypatch):
    config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3, num_attention_heads=2)
    model, ids = get_peft_model(tiny_model("kda", device), config).eval(), tokens(device, 1, 150)
    options = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "max_new_tokens": 1, "output_logits": True}
    monkeypatch.setattr(generation, "TOKENS_AT_ONCE", 64)
    with torch.no_grad():
        assert_agree(model.generate(**options, **WITH_CACHE).logits[0], model(ids).logits[:, -1])
    with pytest.raises(ValueError, match="leave prefill_chunk_size out"):
        model.generate(**options, prefill_chunk_size=64)


def test_sharded_weights_take_a_prompt_whole(device, monkeypatch):
    model, lengths = tiny_model("kda", device), []
    monkeypatch.setattr(generation, "TOKENS_AT_ONCE", 64)
    monkeypatch.setattr(generation, "is_fsdp_managed_module", lambda module: module is model.model.layers[0])
    model.model.embeddings.register_forward_hook(lambda _, inputs, output: lengths.append(output.shape[1]))
    model.generate(tokens(device, 1, 150), max_new_tokens=2)
    assert lengths == [150, 1]


def test_a_full_static_cache_is_named(model, device):
    ids = tokens(device, 1, 12)
    fitting = model.generate(ids, max_new_tokens=4, past_key_values=StaticCache(model.config, 15))
    assert torch.equal(fitting, model.generate(ids, max_new_tokens=4))
    if model.config.attn is None:  # It has no keys, and so no limit.
        ids, cache = tokens(device, 2, 12), StaticCache(model.config, 15)
        generated = model.generate(ids, max_new_tokens=8, past_key_values=cache)
        assert torch.equal(generated, model.generate(ids, max_new_tokens=8))
        return
    with pytest.raises(ValueError, match="16 tokens exceed the static cache"):
        model.generate(ids, max_new_tokens=5, past_key_values=StaticCache(model.config, 15))


def test_stop_strings_take_a_tokenizer(device):
    model, tokenizer = tiny_model("kda", device, vocab_size=257), byte_tokenizer()
    ids = tokens(device, 1, 5)
    whole = model.generate(ids, max_new_tokens=4)
    assert torch.equal(model.generate(ids, max_new_tokens=4, stop_strings=["never said"], tokenizer=tokenizer), whole)
