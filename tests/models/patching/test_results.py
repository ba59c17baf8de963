"""A patched model computes what the unpatched one does."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText, DynamicCache

import fla
from tests.layers.common import assert_agree, assert_gradients_agree, gradients
from tests.models.common import pad, tokens
from tests.models.patching.common import GDN, MODELS, SHARED, families, loss_of, mixer_of, pair

GENERATING = [name for name in MODELS if name != "glm5_next_text"]


def trained_parts(model, loss):
    """A sparse attention's indexer gets no gradient."""
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(parameter.requires_grad and "indexer" not in name)
    return gradients(model, loss)


def assert_same_step(model, stock, ids, tolerance=1e-4, **arguments):
    actual, expected = (each(ids, use_cache=False, **arguments) for each in (model, stock))
    assert_agree(actual[0], expected[0], tolerance)
    assert_gradients_agree(trained_parts(model, loss_of(actual)), trained_parts(stock, loss_of(expected)))


@families(quick=MODELS)
def test_logits_and_gradients(family, device):
    ids, mask = tokens(device, 2, 70), torch.ones(2, 70, dtype=torch.long, device=device)
    mask[1, :5] = mask[1, 30:33] = 0
    assert_same_step(*pair(family, device), ids, attention_mask=mask)


@families(quick=["qwen3_5_text"])
def test_on_the_kernels(family, device):
    from fla.layers.mixer import ConvolveAndScan
    from fla.modules.kernels import norm_linear_backward, project_backward

    (model, stock), ids = pair(family, device, "fused"), tokens(device, 1, 20)
    assert_same_step(model, stock, ids)
    output = mixer_of(model)(torch.ones(1, 2, 64, device=device))  # On torch 2.11, only it keeps the graph alive.
    fused, y = set(), [output.grad_fn]
    for node in y:
        y += [before for before, _ in node.next_functions if before is not None]
        fused.add(getattr(node, "find_grads", node.name()))
    assert fused >= {project_backward, norm_linear_backward, f"{ConvolveAndScan.__name__}Backward"}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("olmo_hybrid", {"linear_allow_neg_eigval": False}),
        ("bailing_hybrid", {"kda_safe_gate": False}),
        ("glm5_next_text", {"linear_lower_bound": None}),
        ("qwen4_text", {"output_gate_type": "silu", "linear_conv_kernel_dim": 3, "rms_norm_eps": 1e-2}),
    ],
)
@pytest.mark.slow
def test_options_of_the_config(family, options, device):
    assert_same_step(*pair(family, device, **options), tokens(device, 1, 20))


@families()
@torch.no_grad()
def test_either_model_continues_the_others_cache(family, device):
    (model, stock), ids = pair(family, device), tokens(device, 2, 20)
    cache, pieces = DynamicCache(config=model.config), ids.split([2, 1, 1, 9, 1, 6], 1)
    turns = zip([model, stock, model, stock, model, model], pieces, strict=True)
    actual = torch.cat([each(piece, past_key_values=cache, use_cache=True)[0] for each, piece in turns], 1)
    assert_agree(actual, stock(ids)[0])


WAYS = {
    "greedy": {},
    "beams": {"num_beams": 2},
    "static": {"cache_implementation": "static", "disable_compile": True},
}


@families(quick=["qwen3_5_text"], among=GENERATING)
@pytest.mark.parametrize("way", WAYS)
def test_generate(family, way, device):
    ids, mask = pad([tokens(device, 1, 9)[0], tokens(device, 1, 5, seed=1)[0]], 9, "left")
    options = WAYS[way] | {"max_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True}
    actual, expected = (each.generate(ids, attention_mask=mask, **options) for each in pair(family, device))
    assert torch.equal(actual.sequences, expected.sequences)
    assert_agree(torch.stack(actual.logits), torch.stack(expected.logits))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_text", "kimi_linear"])
def test_generate_on_the_kernels(family, device):
    ids, options = tokens(device, 2, 6), {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    actual, expected = (each.generate(ids, **options) for each in pair(family, device, "fused"))
    assert_agree(torch.stack(actual.logits), torch.stack(expected.logits))


@pytest.mark.skipif(not hasattr(DynamicCache, "get_recurrent_states_to_keep"), reason="older caches take nothing back")
@pytest.mark.parametrize(("length", "back"), [(6, 3), (3, 3), (3, 1), (1, 1)])
@torch.no_grad()
def test_speculated_tokens_are_taken_back(length, back, device):
    (model, stock), ids = pair("qwen3_5_text", device), tokens(device, 1, 20)
    cache, kept = DynamicCache(config=model.config), 5 + length - back
    model(ids[:, :5], past_key_values=cache)
    cache.activate_past_recording(recurrent_states_to_keep=3)
    model(ids[:, 5 : 5 + length], past_key_values=cache)
    cache.crop(-back)
    assert_agree(model(ids[:, kept:], past_key_values=cache).logits, stock(ids).logits[:, kept:])


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_text", "kimi_linear"])
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_is_as_close_to_float32_as_the_unpatched_mixer(family, autocast, impl, device):
    model, stock = map(mixer_of, pair(family, device, impl))
    x = torch.randn(1, 40, 64, device=device)
    exact = stock(x)
    if not autocast:
        model, stock, x = model.bfloat16(), stock.bfloat16(), x.bfloat16()
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        actual, theirs = model(x), stock(x)
    assert actual.dtype == theirs.dtype
    assert_agree(actual, exact, 1.2 * (theirs - exact).norm().item() / exact.norm().item())
    assert all(grad.isfinite().all() for grad in gradients(model, actual.sum()).values())


@pytest.mark.slow
def test_a_model_that_sees_images(device):
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    config = AutoConfig.for_model(
        "qwen3_5", text_config=SHARED | GDN, vision_config=vision | {"patch_size": 2}, image_token_id=2
    )
    model, ids = AutoModelForImageTextToText.from_config(config).to(device).eval(), tokens(device, 1, 12)
    ids[0, 3:7] = 2
    image = {
        "pixel_values": torch.randn(16, 24, device=device),
        "image_grid_thw": torch.tensor([[1, 4, 4]], device=device),
        "mm_token_type_ids": (ids == 2).int(),
    }
    expected, generated = model(ids, **image).logits, model.generate(ids, **image, max_new_tokens=4)
    fla.patch(model)
    assert_agree(model(ids, **image).logits, expected)
    assert torch.equal(model.generate(ids, **image, max_new_tokens=4), generated)
    packed = model(ids[:, 7:].repeat(1, 2), position_ids=torch.arange(10, device=device)[None] % 5).logits
    assert_agree(packed[:, 5:], packed[:, :5])


@families(quick=["kimi_linear"], among=GENERATING)
def test_the_saved_files_are_the_same(family, tmp_path):
    for name, model in zip(("patched", "stock"), pair(family), strict=True):
        model.save_pretrained(tmp_path / name)
    patched, stock = ({x.name: x.read_bytes() for x in (tmp_path / name).iterdir()} for name in ("patched", "stock"))
    assert patched == stock and "model.safetensors" in stock
