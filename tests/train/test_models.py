"""Models other than our own two, and built ones."""

import dataclasses
import functools
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.modeling_outputs import CausalLMOutput
from transformers.models.llama import modeling_llama
from transformers.models.mistral import modeling_mistral

from fla.evals import perplexity
from fla.models.contract.flops import FlopCounter
from fla.train import TrainConfig, Trainer, load_config
from fla.train.__main__ import main
from tests.train.common import (
    FOREIGN,
    HYBRID,
    column,
    foreign_config,
    held_out,
    model_config,
    read_metrics,
    run,
    small_config,
    write_config,
)
from tests.train.test_resume import assert_same_run

SHIPPED = ["llama", "qwen3_5_text"]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


class BigramConfig(PreTrainedConfig):
    model_type = "test_bigram"

    def __init__(self, width=8, vocab_size=257, shift=0, **kwargs):
        self.width, self.vocab_size, self.shift = width, vocab_size, shift
        super().__init__(**kwargs)


class Bigram(PreTrainedModel):
    """A user's model, with a buffer that training changes, a frozen weight, and one that only some steps reach."""

    config_class = BigramConfig

    def __init__(self, config):
        super().__init__(config)
        self.embed_tokens = torch.nn.Embedding(config.vocab_size, config.width)
        self.lm_head = torch.nn.Linear(config.width, config.vocab_size)
        self.lm_head.bias.requires_grad_(False)
        self.now_and_then = torch.nn.Linear(config.width, config.width)
        self.register_buffer("calls", torch.zeros(()))
        self.post_init()

    def forward(self, input_ids, **kwargs):
        self.calls += self.training
        x = self.embed_tokens(input_ids).roll(self.config.shift, 1) * self.calls
        return CausalLMOutput(logits=self.lm_head(x if self.calls % 2 else self.now_and_then(x)))


@pytest.fixture
def registered():
    AutoConfig.register(BigramConfig.model_type, BigramConfig, exist_ok=True)
    AutoModelForCausalLM.register(BigramConfig, Bigram, exist_ok=True)


def with_model(section, **keys):
    return dataclasses.replace(small_config(**keys), model=section)


def loss_alone(trainer, model, numbers):
    ids, targets, offsets = trainer.mix.pack(numbers)
    assert len(offsets) > len(numbers) + 1
    documents = torch.tensor(ids, device=model.device).split(np.diff(offsets).tolist(), dim=1)
    logits = torch.cat([model.eval()(document, use_cache=False).logits[0] for document in documents])
    return F.cross_entropy(logits, torch.tensor(targets[0], device=model.device)).item()


@pytest.mark.parametrize("model_type", FOREIGN)
def test_the_losses_are_those_of_each_document_alone_in_the_saved_model(on_cpu, model_type):
    no_dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0) if model_type == "gpt2" else {}
    trainer = Trainer(foreign_config(model_type, no_dropout, steps=1, eval_tokens=200))
    assert trainer.mix.parts[0].held_out_tokens % 32
    assert any(hasattr(module, "fla_patch") for module in trainer.model.modules()) == (model_type == "qwen3_5_text")
    before = loss_alone(trainer, trainer.model, trainer.mix.of_step(1, 4, 0))
    (line,) = trainer.run()
    saved = AutoModelForCausalLM.from_pretrained(trainer.folder / "final")
    assert line["loss"] == pytest.approx(before, rel=1e-5)
    assert line["eval_loss"] == pytest.approx(loss_alone(trainer, saved, held_out(trainer)), rel=1e-5)
    saved.save_pretrained("again")
    assert load_file(trainer.folder / "final/model.safetensors").keys() == load_file("again/model.safetensors").keys()
    assert "impl" not in json.loads((trainer.folder / "final/config.json").read_text())


@pytest.mark.parametrize("model_type", [*SHIPPED, "mistral"])
def test_our_attention_gives_the_losses_of_masks(on_cpu, model_type):
    # The weights stand still, or Adam would magnify the rounding in which any two attentions differ.
    keys = {"steps": 2, "learning_rate": 1e-12, "gradient_checkpointing": True}
    masked, ours = (Trainer(foreign_config(model_type, x, **keys)) for x in ({"attn_implementation": "eager"}, {}))
    expected, found = list(masked.run()), list(ours.run())
    assert (masked.attention, ours.attention, ours.model.config._attn_implementation) == ("eager", "fla", "sdpa")
    for name in ("loss", "grad_norm"):
        assert column(found, name) == pytest.approx(column(expected, name), rel=1e-4)


def test_a_model_that_needs_more_than_our_attention_keeps_its_masks(on_cpu, monkeypatch):
    capped = AutoModelForCausalLM.from_config(
        AutoConfig.for_model("gemma2", vocab_size=257, head_dim=16, **FOREIGN["llama"])
    )
    own = capped.config._attn_implementation  # From transformers 5.27 on, that is not "sdpa".
    assert Trainer(small_config(), model=capped).attention == own != "fla"
    assert Trainer(foreign_config("llama", {"attn_implementation": "sdpa"})).attention == "sdpa"
    # This one has its window only in the mask.
    monkeypatch.setattr(modeling_mistral, "MistralAttention", modeling_llama.LlamaAttention)
    config = AutoConfig.for_model("mistral", vocab_size=257, attention_bias=False, **FOREIGN["mistral"])
    assert Trainer(small_config(), model=AutoModelForCausalLM.from_config(config)).attention == "sdpa"


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, slow(True)])
@pytest.mark.parametrize("model_type", SHIPPED)
def test_flash_attention_on_a_gpu(model_type, compiled):
    torch.compiler.reset()
    masked = Trainer(foreign_config(model_type, {"impl": "reference", "attn_implementation": "eager"}))
    flash = Trainer(foreign_config(model_type, {"impl": "fused"}, precision="bf16", compile=compiled))
    assert (masked.attention, flash.attention) == ("eager", "fla")
    assert column(flash.run(), "loss") == pytest.approx(column(masked.run(), "loss"), rel=0.01)


@pytest.mark.parametrize(
    ("model_type", "precision", "backend"),
    [
        ("llama", "bf16", "eager"),
        slow("llama", "bf16", "inductor"),
        slow("llama", "float32", "aot_eager"),
        slow("qwen3_5_text", "bf16", "aot_eager"),
    ],
)
def test_one_whole_graph_serves_each_kind_of_block_whatever_the_documents(
    on_cpu, monkeypatch, model_type, precision, backend
):
    torch.compiler.reset()
    graphs, compile = [], torch.compile

    def counted(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    monkeypatch.setattr(torch, "compile", lambda function, **_: compile(function, backend=counted, fullgraph=True))
    config = foreign_config(model_type, {"num_hidden_layers": 4}, precision=precision, learning_rate=1e-3)
    plain, compiled = Trainer(config), Trainer(dataclasses.replace(config, compile=True))
    assert column(compiled.run(), "loss") == pytest.approx(column(plain.run(), "loss"), rel=3e-3)
    sequences = plain.mix
    assert len({len(sequences.pack(sequences.of_step(step, 4, 0)).offsets) for step in (1, 2, 3, 4)}) > 1
    assert len(graphs) == (1 if model_type == "llama" else 2)


@pytest.mark.parametrize(
    ("section", "cause"),
    [
        ({"model_type": "mamba", "hidden_size": 8, "num_hidden_layers": 1}, "a document sees the one before it"),
        ({"model_type": "bloom", "hidden_size": 8, "n_layer": 1, "n_head": 2}, "a document sees the one before it"),
        ({"model_type": "test_bigram", "shift": 1}, "a document sees the one before it"),
        ({"model_type": "test_bigram", "shift": -1}, "a token sees later ones"),
        ({"model_type": "gpt2"} | FOREIGN["gpt2"] | {"n_positions": 16}, "seq_len is 32, and the model has 16"),
    ],
)
def test_a_model_that_would_train_wrongly_is_refused(on_cpu, registered, section, cause):
    with pytest.raises(ValueError, match=cause):
        Trainer(with_model(section))
    assert not Path("runs").exists()


def test_a_model_that_counts_positions_otherwise_is_refused():
    config = AutoConfig.for_model("roberta", is_decoder=True, vocab_size=257, intermediate_size=8, **FOREIGN["gpt2"])
    with pytest.raises(ValueError, match="does not count positions from 0"):
        Trainer(small_config(), model=AutoModelForCausalLM.from_config(config))


@pytest.mark.parametrize(
    "model_type", ["gpt2", slow("mixtral")]
)  # With dropout, and with weights that are stored apart
def test_a_run_resumes_as_an_unbroken_one(on_cpu, model_type):
    run(config := foreign_config(model_type, save_every=2), until=3)
    assert run(config) == [3, 4]
    run(dataclasses.replace(config, output="unbroken"))
    assert_same_run(f"runs/{model_type}-1", "unbroken")
    finished = Trainer(dataclasses.replace(config, output="unbroken")).model
    checkpoint = AutoModelForCausalLM.from_pretrained("unbroken/checkpoints/step-00000004")
    torch.testing.assert_close(checkpoint.state_dict(), finished.state_dict(), rtol=0, atol=0)


def test_a_stock_model_that_was_changed_resumes_with_what_it_was_given(on_cpu):
    def count(model, *_):
        model.calls += 1

    def changed():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("mixtral", **FOREIGN["mixtral"], vocab_size=257))
        model.model.norm = torch.nn.Sequential(model.model.norm, torch.nn.Linear(32, 32))
        model.register_buffer("calls", torch.zeros(()))
        model.register_forward_hook(count)
        return model

    config = with_model({}, steps=2, save_every=1, output="out")
    next(Trainer(config, model=changed()).run())
    list(Trainer(config, model=(model := changed())).run())
    assert model.calls > 2
    list(Trainer(dataclasses.replace(config, output="unbroken"), model=changed()).run())
    assert_same_run("out", "unbroken")


def test_a_registered_model_trains_and_resumes_with_its_buffers(on_cpu, registered):
    run(config := with_model({"model_type": "test_bigram", "width": 6}, steps=6, save_every=3, output="out"), until=4)
    assert run(config) == [4, 5, 6]
    run(dataclasses.replace(config, output="unbroken"))
    assert_same_run("out", "unbroken")
    saved = AutoModelForCausalLM.from_pretrained("out/final")
    assert (saved.calls, saved.config.width, saved.lm_head.bias.any()) == (6, 6, False)
    with pytest.raises(ValueError, match=r"the nearest valid one is 'model\.width'"):
        Trainer(with_model({"model_type": "test_bigram", "widht": 6}))
    with pytest.raises(ValueError, match=r"compile goes block by block"):
        Trainer(dataclasses.replace(config, compile=True))


@pytest.mark.parametrize("config", [slow(small_config()), foreign_config("llama")], ids=["kda", "llama"])
def test_a_built_model_trains_in_place_and_resumes(on_cpu, config, caplog):
    def built(**keys):
        torch.manual_seed(config.seed)
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(**config.model | keys, vocab_size=257))

    run(dataclasses.replace(config, output="unbroken"))
    config = dataclasses.replace(config, save_every=2, output="out")
    next(line for line in Trainer(config, model=built()).run() if line["step"] == 3)
    assert "model section is not used" in caplog.text
    with pytest.raises(FileExistsError, match=r"model\.initializer_range was .* and is now 0\.5"):
        Trainer(config, model=built(initializer_range=0.5))
    with pytest.raises(ValueError, match=r"given a built \w+ForCausalLM"):
        Trainer(load_config("out/config.yaml", output="out"))
    trainer = Trainer(load_config("out/config.yaml", output="out"), model=(model := built()))
    assert (trainer.model, column(trainer.run(), "step")) == (model, [3, 4])
    assert_same_run("out", "unbroken")
    assert json.loads(Path("out/final/generation_config.json").read_text())["eos_token_id"] == 256
    with pytest.raises(ValueError, match="init_from and a built model"):
        Trainer(TrainConfig(init_from="out/final"), model=model)


@pytest.mark.parametrize(
    ("parent", "free", "saved", "fixed"),
    [
        (foreign_config("llama"), "rope_theta", "rope_parameters", "num_key_value_heads"),
        slow(foreign_config("qwen3_5_text"), "rope_parameters.rope_theta", "rope_parameters", "linear_conv_kernel_dim"),
        slow(small_config(HYBRID), "attn.rope_theta", "attn", "conv_size"),
    ],
    ids=["llama", "qwen", "kda"],
)
def test_init_from_lets_keys_change_that_leave_the_shapes_alone(on_cpu, parent, free, saved, fixed):
    run(dataclasses.replace(parent, steps=1, output="parent"))
    keys = {"init_from": "parent/final", "data": "corpus.jsonl", "seq_len": 32, "steps": 1, "learning_rate": 1e-12}
    same, changed = (Trainer(load_config(**keys | more)) for more in ({}, {f"model.{free}": 3}))
    before, after = (list(trainer.run())[-1]["eval_loss"] for trainer in (same, changed))
    assert after != before == pytest.approx(read_metrics("parent")[-1]["eval_loss"], rel=1e-5)
    assert getattr(changed.model.config, saved) == getattr(same.model.config, saved) | {"rope_theta": 3}
    with pytest.raises(ValueError, match=rf"model\.{fixed} is 2, but parent/final has"):
        Trainer(load_config(**keys, **{f"model.{free}": 3, f"model.{fixed}": 2}))


def changed_config(model_type, parent, **keys):
    model_config({"model_type": model_type} | parent).save_pretrained("parent")
    return model_config(keys, "parent")


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize("name", ["rope_type", "type"])
def test_init_from_takes_rotary_scaling_as_model_cards_write_it(key, name):
    config = changed_config("llama", FOREIGN["llama"] | {"rope_theta": 7.0}, **{key: {name: "linear", "factor": 2.0}})
    assert config.rope_parameters == {"rope_type": "linear", "factor": 2.0, "rope_theta": 7.0}


def test_init_from_asks_which_kind_of_layer_a_rope_theta_is_for():
    with pytest.raises(ValueError, match=r"model\.rope_parameters\.KIND\.rope_theta.*full_attention"):
        changed_config("gemma3_text", FOREIGN["llama"], rope_theta=3)
    config = changed_config("gemma3_text", FOREIGN["llama"], rope_parameters={"sliding_attention": {"rope_theta": 3}})
    assert config.rope_parameters["sliding_attention"]["rope_theta"] == 3


def test_with_init_from_the_layer_types_follow_the_keys_that_give_them():
    window = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
    assert changed_config("qwen3", FOREIGN["llama"], **window).layer_types == ["full_attention", "sliding_attention"]
    hybrid, kinds = FOREIGN["qwen3_5_text"], ["linear_attention", "full_attention"]
    for keys in (hybrid, {"rope_theta": 3}):
        assert changed_config("qwen3_5_text", hybrid, **keys).layer_types == kinds
    with pytest.raises(ValueError, match=r"model\.full_attention_interval is 1, but parent has another"):
        changed_config("qwen3_5_text", hybrid, **hybrid | {"full_attention_interval": 1})
    with pytest.raises(ValueError, match=r"unknown key 'model\.full_attention_interval'"):
        changed_config("qwen3", FOREIGN["llama"], full_attention_interval=2)


def test_a_run_ends_well_although_its_model_cannot_generate(on_cpu, registered, capsys):
    main([write_config(with_model({"model_type": "test_bigram"}, steps=1))])
    assert "no sample, since the saved model's generate fails with" in capsys.readouterr().out


@pytest.mark.parametrize("model_type", ["llama", slow("qwen3_5_text")])
def test_checkpointed_blocks_are_compiled_too(on_cpu, monkeypatch, model_type):
    torch.compiler.reset()
    calls, compile = [], torch.compile

    def counted(graph, inputs):
        return lambda *args: calls.append(graph) or graph(*args)

    monkeypatch.setattr(torch, "compile", lambda function, **keys: compile(function, backend=counted, **keys))
    counts, losses = [], []
    for checkpoints in (False, True):
        config = foreign_config(model_type, steps=2, compile=True, gradient_checkpointing=checkpoints)
        losses.append(column(Trainer(config).run(), "loss"))
        counts.append(len(calls) - sum(counts))
    # Each block runs again in both steps' backward passes, and once before the first.
    assert counts[1] / 5 == counts[0] / 2 > 0
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)


def test_no_command_lets_transformers_fetch_kernels(on_cpu, monkeypatch):
    asked = []
    run(foreign_config("llama", steps=1, output="parent"))
    monkeypatch.setattr(PreTrainedModel, "set_use_kernels", lambda model, uses, *_: asked.append(uses))
    main(["--init-from", "parent/final", "--data", "corpus.jsonl", "steps=1", "seq_len=32"])
    perplexity.main(["parent/final", "--data", "corpus.jsonl", "--max-documents", "1"])
    assert asked == [False] * 3


@pytest.mark.parametrize("spelling", [0, 1])
def test_a_key_with_two_names_takes_either(spelling):
    values = {
        ("num_experts", "num_local_experts"): 4,
        ("num_experts_per_token", "num_experts_per_tok"): 3,
        ("model_max_length", "max_position_embeddings"): 99,
        ("num_shared_experts", "n_shared_experts"): 2,
    }
    keys = {names[spelling]: value for names, value in values.items()}
    parent = {"model_type": "kimi_linear", "hidden_size": 8, "num_hidden_layers": 3, "first_k_dense_replace": 2} | keys
    config = model_config(parent)
    assert all(getattr(config, name) == value for names, value in values.items() for name in names)
    assert config.mlp_layer_types == ["dense", "dense", "sparse"]
    config.save_pretrained("parent")
    changed = model_config({("num_experts_per_token", "num_experts_per_tok")[spelling]: 1}, "parent")
    assert (changed.num_experts_per_tok, changed.num_local_experts) == (1, 4)
    with pytest.raises(ValueError, match="two names of one key"):
        model_config(parent | {"num_experts": 4, "num_local_experts": 5})


@pytest.mark.slow
def test_a_sharded_compiled_checkpointed_llama_trains_as_a_plain_one(on_cpu, monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    config = foreign_config("llama", steps=3, precision="bf16", learning_rate=1e-3)
    expected = column(Trainer(config).run(), "loss")
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    trainer = Trainer(dataclasses.replace(config, compile=True, gradient_checkpointing=True))
    try:
        assert column(trainer.run(), "loss") == pytest.approx(expected, rel=3e-3)
    finally:
        trainer.processes.leave()


def test_the_command_samples_within_a_models_positions(capsys):
    main([write_config(foreign_config("gpt2", steps=1))])
    printed = capsys.readouterr().out
    assert "model: gpt2, " in printed
    assert "attention: fla" in printed
    assert printed.partition("sample:\n")[2].strip()


def test_flops_count_active_experts_windows_and_patched_mixers():
    def flops(model_type):
        return FlopCounter(Trainer(foreign_config(model_type)).model)(np.array([0, 7]))

    attention, mlp, head, pair = 32 * (32 + 16 + 16 + 32), 3 * 32 * 64, 32 * 257, 2 * 32
    assert flops("llama") == 6 * (7 * (2 * (attention + mlp) + head) + 2 * 28 * pair)
    assert flops("mistral") == flops("llama") - 6 * 2 * 3 * pair
    assert flops("mixtral") == flops("llama") + 6 * 7 * 2 * (mlp + 32 * 3)
    mixer = 32 * (16 + 16 + 32 + 32 + 2 + 2 + 32) + 3 * 2 * 16 * 16
    assert flops("qwen3_5_text") == 6 * (7 * (mixer + attention + 32 * 32 + 2 * mlp + head) + 28 * pair)
