"""transformers' heads for sequences and tokens, on a pretrained decoder."""

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification

from fla.data.tokenizer import byte_tokenizer
from tests.layers.common import assert_agree
from tests.models.common import pad, tiny_model, tokens
from tests.test_import import run

HEADS = pytest.mark.parametrize("auto", [AutoModelForSequenceClassification, AutoModelForTokenClassification])


@pytest.fixture
def folder(model, tmp_path):
    model.save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_sequence_is_scored_by_its_last_token(model, folder, side, device):
    head = AutoModelForSequenceClassification.from_pretrained(folder, num_labels=3, pad_token_id=1).to(device)
    rows, labels = [tokens(device, 1, length, seed=length)[0] for length in (5, 12)], torch.tensor([2, 0]).to(device)
    want = head.score(torch.stack([model.model(row[None]).last_hidden_state[0, -1] for row in rows]))
    got = head(*pad(rows, 12, side), labels=labels)
    assert_agree(got.logits, want)
    assert_agree(got.loss, F.cross_entropy(want, labels))


def test_packed_tokens_are_scored_as_if_alone(model, folder, device):
    head, ids = AutoModelForTokenClassification.from_pretrained(folder, num_labels=3).to(device), tokens(device, 2, 7)
    want = head.score(model.model(ids).last_hidden_state).flatten(0, 1)
    positions, labels = torch.arange(7, device=device).repeat(1, 2), ids.view(1, 14) % 3
    got = head(ids.view(1, 14), position_ids=positions, labels=labels)
    assert_agree(got.logits[0], want)
    assert_agree(got.loss, F.cross_entropy(want, labels[0]))


@HEADS
@pytest.mark.parametrize("tied", [False, True])
def test_a_head_trains_and_is_saved(auto, tied, device, tmp_path):
    tiny_model("kda", device, tie_word_embeddings=tied).save_pretrained(tmp_path)
    head, ids = auto.from_pretrained(tmp_path).to(device), tokens(device, 1, 9)
    head(ids).logits.square().sum().backward()
    assert all(parameter.grad.any() for parameter in head.parameters())
    head.save_pretrained(tmp_path / "head")
    assert torch.equal(auto.from_pretrained(tmp_path / "head").to(device)(ids).logits, head(ids).logits)
    with pytest.raises(ValueError, match="takes no cp_context"):
        head(ids, cp_context=object())


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["kda", "gdn-hybrid"])
def test_trl_trains_a_reward_model_from_a_folder(variant, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    tiny_model(variant, "cpu", vocab_size=257).save_pretrained(tmp_path)
    (tokenizer := byte_tokenizer()).save_pretrained(tmp_path)
    pairs = [{"chosen": "yes" * count, "rejected": "no" * (5 - count)} for count in range(1, 5)]
    options = {"use_cpu": True, "bf16": False, "report_to": "none", "learning_rate": 1e-2, "num_train_epochs": 4}
    settings = trl.RewardConfig(str(tmp_path / "reward"), **options)
    trainer = trl.RewardTrainer(str(tmp_path), settings, train_dataset=datasets.Dataset.from_list(pairs))
    trainer.train()
    trainer.save_model()
    head = AutoModelForSequenceClassification.from_pretrained(tmp_path / "reward")
    for pair in pairs:
        chosen, rejected = (head(**tokenizer(x + tokenizer.eos_token, return_tensors="pt")) for x in pair.values())
        assert chosen.logits > rejected.logits + 1


@pytest.mark.slow
@HEADS
def test_a_head_loads_without_importing_fla(auto, tmp_path):
    tiny_model("gdn", "cpu").save_pretrained(tmp_path / "model")
    load = f"transformers.{auto.__name__}.from_pretrained('model', trust_remote_code=True)"
    run(f"import transformers; assert {load}.score.out_features == 2", tmp_path, HF_HOME=str(tmp_path))
