import numpy as np
import pytest
from transformers import AutoTokenizer

from fla.train.data import batch_indices, split_sequences
from fla.train.tokenizer import SEPARATOR_ID, byte_tokenizer, encode_documents


@pytest.mark.parametrize(
    "text",
    [" a , b .\r\n\t don't  ", "é日本語🙂", "a<|endoftext|>b", "".join(map(chr, range(300)))],
    ids=["spaces", "unicode", "separator", "all"],
)
def test_saved_tokenizer_gives_bytes_and_round_trips(tmp_path, text):
    byte_tokenizer().save_pretrained(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    ids = tokenizer(text).input_ids
    assert ids == list(text.encode())
    assert tokenizer.decode(ids) == text
    assert tokenizer.bos_token_id == tokenizer.eos_token_id == SEPARATOR_ID == len(tokenizer) - 1
    assert encode_documents([text, text]).tolist() == [SEPARATOR_ID, *ids] * 2


@pytest.mark.parametrize(("eval_tokens", "held_count"), [(1, 1), (40, 5), (10**6, 12)])
def test_every_sequence_is_trained_on_or_held_out(eval_tokens, held_count):
    train, held = split_sequences(np.arange(1003), 8, eval_tokens)
    assert held.shape == (held_count, 8)
    assert sorted(np.concatenate([train, held]).ravel()) == list(range(1000))


def test_too_little_data_is_refused():
    with pytest.raises(ValueError, match=r"15 tokens.*seq_len"):
        split_sequences(np.arange(15), 8, 8)


def test_each_epoch_is_a_new_shuffle_of_every_sequence():
    def epochs(seed):
        return np.concatenate([batch_indices(step, 6, 20, seed) for step in range(1, 11)]).reshape(3, 20).tolist()

    assert all(sorted(epoch) == list(range(20)) for epoch in epochs(0))
    assert len({tuple(epoch) for epoch in epochs(0) + epochs(1)}) == 6
    assert batch_indices(2, 6, 20, 0).tolist() == epochs(0)[0][6:12]
