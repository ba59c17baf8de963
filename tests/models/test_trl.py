"""TRL's trainers and its command, on tiny saved models that they load by name."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForSequenceClassification

import fla
from fla.data.tokenizer import byte_tokenizer
from tests.layers.common import assert_agree, lengthen_memory
from tests.models.common import tiny_model
from tests.models.patching.common import stock_model
from tests.models.patching.test_on_load import is_patched, multimodal_config
from tests.train import common

trl, peft, datasets = (pytest.importorskip(name) for name in ("trl", "peft", "datasets"))
pytestmark = pytest.mark.slow

WORDS = ["one", "three", "eleven", "a hundred"]
QUICK = {"max_steps": 2, "learning_rate": 0.01, "use_cpu": True, "bf16": False, "report_to": "none", "logging_steps": 1}
ROLLOUTS = {"per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 6, "beta": 0.1}
TOKENS = {"vocab_size": 257, "pad_token_id": 256, "bos_token_id": 256, "eos_token_id": 256}
# TRL's script leaves DDP as the last owner of the gloo group, and torch can deadlock in freeing it from there.
SFT_HOLDING_THE_GROUP = """
import runpy
import torch.distributed as dist
dist.init_process_group("gloo")
group = dist.group.WORLD
runpy.run_module("trl.scripts.sft", run_name="__main__")
del group
"""


def chat(word, answer=None):
    return [{"role": "user", "content": f"Say {word}"}, {"role": "assistant", "content": answer or word}]


def rows(row):
    return datasets.Dataset.from_list([row(word) for word in WORDS])


def save(model):
    model.save_pretrained("start")
    byte_tokenizer().save_pretrained("start")
    return model


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    fla.patch_on_load(False)


def sft(lora=None, **options):
    settings, chats = trl.SFTConfig("tuned", **QUICK | options), rows(lambda word: {"messages": chat(word)})
    return trl.SFTTrainer("start", settings, train_dataset=chats, processing_class=byte_tokenizer(), peft_config=lora)


def with_rewards(method="GRPO", **options):
    def reward(completion_ids, **_):
        return [sum(ids) / 100 for ids in completion_ids]

    settings = getattr(trl, f"{method}Config")("tuned", **QUICK | ROLLOUTS | options)
    prompts, make = rows(lambda word: {"prompt": f"Say {word}"}), getattr(trl, f"{method}Trainer")
    return make("start", reward, settings, train_dataset=prompts, processing_class=byte_tokenizer())


@pytest.mark.parametrize("method", ["SFT", "LoRA", "GRPO", "RLOO"])
def test_a_multimodal_checkpoint_is_patched_and_saved_whole(method):
    torch.manual_seed(0)
    save(lengthen_memory(AutoModelForImageTextToText.from_config(multimodal_config(**TOKENS))))
    fla.patch_on_load()
    if method in ("GRPO", "RLOO"):
        trainer = with_rewards(method, sync_ref_model=True, ref_model_sync_steps=1, ref_model_mixup_alpha=1.0)
    else:
        lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear") if method == "LoRA" else None
        trainer = sft(lora, packing=True)
    trainer.train()
    (trainer.model.merge_and_unload() if method == "LoRA" else trainer.model).save_pretrained("tuned")
    start, tuned = (load_file(f"{name}/model.safetensors") for name in ("start", "tuned"))
    assert is_patched(trainer.model) and start.keys() == tuned.keys() and any("visual" in name for name in start)
    for name in start:
        if "visual" in name or "proj" in name:
            assert torch.equal(start[name], tuned[name]) == ("visual" in name), name
    if method in ("GRPO", "RLOO"):
        assert is_patched(trainer.ref_model)
        torch.testing.assert_close(trainer.ref_model.state_dict(), trainer.model.state_dict())


@pytest.mark.parametrize("processes", [1, 2])
def test_the_command_keeps_the_packed_documents_of_trl_sft_apart(processes, monkeypatch):
    stock = save(stock_model("qwen3_5_text", **TOKENS))
    texts = [f"Say {word}" for word in WORDS]
    Path("data").mkdir()
    Path("data/train.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    settings = QUICK | {"model_name_or_path": "start", "dataset_name": "data", "output_dir": "tuned"}
    settings |= {"packing": True, "max_length": 32, "per_device_train_batch_size": 2 // processes}
    Path("sft.yaml").write_text(json.dumps(settings))
    Path("script.py").write_text(SFT_HOLDING_THE_GROUP)
    launcher = ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "script.py"]
    monkeypatch.setenv("HF_DATASETS_CACHE", "cache")
    command = launcher if processes == 2 else ["trl", "sft"]
    # It hides the GPUs. Even with `use_cpu`, accelerate would give each process one.
    process = common.start("-m", "fla.run", *command, "--config", "sft.yaml")
    try:
        _, errors = process.communicate(timeout=600)
    finally:
        process.terminate()  # torchrun passes this on to its workers.
    assert process.returncode == 0, errors
    assert errors.count("fla.run: patched Qwen3_5ForCausalLM") == processes
    documents = [torch.tensor([[*text.encode(), 256]]) for text in texts]
    total = sum(stock(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in documents)
    first = json.loads(Path("tuned/checkpoint-2/trainer_state.json").read_text())["log_history"][0]
    assert first["loss"] == pytest.approx(total / sum(map(len, texts)), rel=1e-5)


@pytest.mark.parametrize(("method", "tied"), [("SFT", False), ("reward", False), ("reward", True)])
def test_lora_trains_and_saves_the_tokens_that_a_chat_template_adds(method, tied):
    """With a tied head, TRL 1.21's SFT fails for a Llama too: it reads a `bias` that PEFT's wrapper lacks."""
    save(tiny_model("kda", "cpu", tie_word_embeddings=tied, **TOKENS))
    source = byte_tokenizer()
    source.add_special_tokens({"additional_special_tokens": ["<turn>"]})
    source.chat_template = "{% for x in messages %}{{ '<turn>' + x.content + eos_token }}{% endfor %}"
    source.save_pretrained("template")
    lora = peft.LoraConfig(task_type="CAUSAL_LM" if method == "SFT" else "SEQ_CLS")
    if method == "SFT":
        trainer = sft(lora, chat_template_path="template")
        base = AutoModelForCausalLM.from_pretrained("start")
    else:
        settings = trl.RewardConfig("tuned", **QUICK, chat_template_path="template")
        pairs = rows(lambda word: {"chosen": chat(word), "rejected": chat(word, "no")})
        trainer = trl.RewardTrainer("start", settings, train_dataset=pairs, peft_config=lora)
        base = AutoModelForSequenceClassification.from_pretrained("start", num_labels=1)
    model, ids = trainer.model, torch.tensor([trainer.processing_class.encode("<turn>Say")])
    before = model.get_input_embeddings()(ids).detach()
    trainer.train()
    trainer.save_model()
    assert (model.get_input_embeddings()(ids) != before).any(-1).tolist() == [[True, False, False, False]]
    base.resize_token_embeddings(model.config.vocab_size)
    assert_agree(peft.PeftModel.from_pretrained(base, "tuned")(ids).logits, model.eval()(ids).logits)


def test_grpo_casts_a_tied_head_to_float32():
    start = save(tiny_model("kda", "cpu", tie_word_embeddings=True, **TOKENS).bfloat16())
    trainer = with_rewards(cast_lm_head_to_fp32=True, model_init_kwargs={"dtype": "bfloat16"})
    model, ids = trainer.model, torch.tensor([list(b"Say one")])
    expected = start.model(ids).last_hidden_state.float() @ start.lm_head.weight.float().T
    assert_agree(model(ids).logits, expected)
    trainer.train()
    assert model.lm_head.weight is model.get_input_embeddings().weight and model.lm_head.weight.dtype == torch.float32
    assert trainer.state.log_history[0]["kl"] == pytest.approx(0, abs=1e-6)
    for (name, x), y in zip(model.named_parameters(), start.parameters(), strict=True):
        assert x.isfinite().all() and (x.ndim == 1 or not torch.equal(x, y.to(x.dtype))), name
