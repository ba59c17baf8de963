import pytest
import torch

from fla.layers.utils import get_unpad_data, index_first_axis, pad_input
from fla.ops.utils import (
    prepare_chunk_indices,
    prepare_cu_seqlens_from_mask,
    prepare_lens_from_mask,
    prepare_sequence_ids,
)
from fla.utils import tensor_cache

MASK = [[0, 1, 1, 1], [0, 0, 0, 0], [1, 0, 1, 0]]


def test_lengths_and_offsets(device):
    mask = torch.tensor(MASK, device=device)
    lengths, offsets = prepare_lens_from_mask(mask), prepare_cu_seqlens_from_mask(mask.bool())
    assert (lengths.tolist(), offsets.tolist()) == ([3, 0, 2], [0, 3, 3, 5])
    assert lengths.dtype == offsets.dtype == torch.int32
    assert prepare_cu_seqlens_from_mask(mask, torch.int64).dtype == torch.int64


def test_chunk_indices(device):
    offsets = torch.tensor([0, 0, 1, 66, 66, 130], device=device, dtype=torch.int32)
    for chunks in (prepare_chunk_indices(offsets, 64), prepare_chunk_indices(offsets, 64, offsets.cpu())):
        assert chunks.tolist() == [[1, 0], [2, 0], [2, 1], [4, 0]]
        assert (chunks.dtype, chunks.device) == (offsets.dtype, offsets.device)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize(("offsets", "expected"), [([0, 0, 2, 2, 5, 5], [1, 1, 3, 3, 3]), ([0, 1], [0]), ([0], [])])
def test_sequence_ids(device, dtype, offsets, expected):
    offsets = torch.tensor(offsets, device=device, dtype=dtype)
    for ids in (prepare_sequence_ids(offsets), prepare_sequence_ids(offsets, cu_seqlens_cpu=offsets.cpu())):
        assert (ids.tolist(), ids.dtype, ids.device) == (expected, torch.int64, offsets.device)


def test_sequence_ids_read_only_the_offsets_on_the_host():
    offsets = torch.tensor([0, 2, 5])
    assert prepare_sequence_ids(offsets.to("meta"), offsets).shape == (5,)


def test_sequence_ids_refuse_bad_offsets():
    good = torch.tensor([0, 2, 5])
    for message, offsets in {
        "start at 0, got 1": [good + 1],
        "got no offsets": [good[:0]],
        "cu_seqlens_cpu must never decrease": [good, torch.tensor([0, 6, 5])],
        r"cu_seqlens_cpu must have shape \[3\]": [good, good[:2]],
        r"shape \[N \+ 1\]": [good[None]],
        "dtypes": [good.float()],
    }.items():
        with pytest.raises(ValueError, match=message):
            prepare_sequence_ids(*offsets)


def test_unpadding_and_padding(device):
    mask, x = torch.tensor(MASK, device=device), torch.randn(3, 4, 2, 5, device=device, requires_grad=True)
    indices, offsets, longest = get_unpad_data(mask)
    assert (indices.tolist(), offsets.tolist(), longest) == ([1, 2, 3, 8, 10], [0, 3, 3, 5], 3)
    padded = pad_input(index_first_axis(x.flatten(0, 1), indices), indices, 3, 4)
    assert torch.equal(padded, x * mask[..., None, None])
    assert torch.equal(torch.autograd.grad(padded.sum(), x)[0].bool(), padded != 0)


def test_tensor_cache_remembers_four_calls_by_identity():
    double = tensor_cache(lambda x, y=None: 2 * x)
    inputs = [torch.ones(2) for _ in range(5)]
    results = [double(x) for x in inputs]
    assert all(double(x) is result for x, result in zip(inputs[1:], results[1:], strict=True))
    assert double(inputs[0]) is not results[0]
    assert double(inputs[4], y=1) is not results[4]
