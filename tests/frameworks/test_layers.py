"""The training frameworks' own layers on this package. Each test runs in an environment that has its framework."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh

from fla import requirements
from tests.frameworks.common import (
    DEVICE,
    EPS,
    HEAD,
    HIDDEN,
    KIMI,
    QWEN,
    UNPACKED,
    assert_follows,
    assert_ranks_follow,
    built,
    documents,
    kimi_formula,
    modeling,
    needs,
    offsets,
    positions,
    qwen_formula,
    running,
)
from tests.layers.common import assert_agree, assert_gradients_agree, gradients
from tests.ranks import on_ranks, with_ranks

pytestmark = pytest.mark.slow


def qwen(monkeypatch):
    """The GDN layer of transformers' Qwen3.5, which the frameworks patch. Build it before importing one."""
    module = modeling("qwen3_5")
    for kind in module.Qwen3_5GatedDeltaNet, module.Qwen3_5DecoderLayer:
        monkeypatch.setattr(kind, "forward", kind.forward)
    return built(module.Qwen3_5GatedDeltaNet, module.Qwen3_5TextConfig(**QWEN), 0)


@needs("verl")
def test_verl_qwen(impl, monkeypatch):
    layer = qwen(monkeypatch)
    from verl.models.transformers.qwen3_5 import qwen3_5_gated_delta_net_forward as forward

    call = partial(forward, layer, cu_seqlens=offsets(), cu_seqlens_cpu=offsets().cpu())
    assert_follows(qwen_formula, layer, call, impl)


@needs("verl")
@with_ranks(2)
@on_ranks
def test_verl_qwen_on_ranks(group, impl, monkeypatch):
    layer = qwen(monkeypatch)
    from verl.models.transformers.qwen3_5 import qwen3_5_gated_delta_net_forward as forward

    monkeypatch.setattr("verl.utils.ulysses._ULYSSES_SEQUENCE_PARALLEL_GROUP", group)
    assert_ranks_follow(qwen_formula, layer, partial(forward, layer, cu_seqlens=offsets()), impl, group)


@needs("llamafactory")
def test_llama_factory_qwen(impl, monkeypatch):
    layer = qwen(monkeypatch)
    from llamafactory.model.patcher import patch_qwen3_5_forward

    patch_qwen3_5_forward(SimpleNamespace(config=SimpleNamespace(architectures=["Qwen3_5ForConditionalGeneration"])))
    assert_follows(qwen_formula, layer, partial(layer, position_ids=positions()), impl)


@needs("axolotl")
@pytest.mark.parametrize("torch_compile", [False, True])
def test_axolotl_qwen(impl, torch_compile, monkeypatch):
    """To compile, it would wrap flash-linear-attention's internals. Without them it calls the public ops."""
    layer = qwen(monkeypatch)
    from axolotl.monkeypatch.models.qwen3_5.modeling import patch_qwen3_5_modeling_packing

    patch_qwen3_5_modeling_packing(torch_compile=torch_compile)
    assert_follows(qwen_formula, layer, partial(layer, position_ids=positions()), impl)


def axolotl_kimi():
    from axolotl.model_support.kimi_linear.modeling_kimi import KimiDeltaAttention, KimiLinearConfig

    return built(KimiDeltaAttention, KimiLinearConfig(hidden_size=HIDDEN, rms_norm_eps=EPS, linear_attn_config=KIMI), 0)


@needs("axolotl")
def test_axolotl_kimi_linear(impl):
    layer = axolotl_kimi()
    assert_follows(kimi_formula, layer, partial(layer, attention_mask=documents()), impl)


@needs("ringmaster")
@with_ranks(2)
@on_ranks
def test_axolotl_on_ranks(group, impl, monkeypatch):
    from ringmaster.recurrent import wire_gated_delta, wire_kda

    wire_gated_delta([layer := qwen(monkeypatch)], group)
    assert_ranks_follow(qwen_formula, layer, layer, impl, group, UNPACKED)
    wire_kda([layer := axolotl_kimi()], group)
    assert_ranks_follow(kimi_formula, layer, layer, impl, group, UNPACKED)


@needs("axolotl")
def test_axolotl_bailing(impl):
    from axolotl.model_support.bailing_hybrid import modeling_bailing_moe_v3 as bailing

    sizes = {"hidden_size": HIDDEN, "head_dim": HEAD, "num_attention_heads": 2, "num_key_value_heads": 2}
    gate = {"kda_safe_gate": True, "kda_lower_bound": -5.0, "no_kda_lora": False}
    config = bailing.BailingMoeV3Config(**sizes, **gate, rms_norm_eps=EPS)
    layer = built(bailing.BailingMoeV3KimiDeltaAttention, config, 0)
    assert_follows(partial(kimi_formula, lower_bound=-5.0), layer, partial(layer, position_ids=positions()), impl)


def nemo_qwen():
    from nemo_automodel.components.models.qwen3_5_moe.cp_linear_attn import CPAwareGatedDeltaNet

    return built(CPAwareGatedDeltaNet, modeling("qwen3_5_moe").Qwen3_5MoeTextConfig(**QWEN), 0)


def nemo_kimi(lower_bound):
    """Kimi K3's layer with a bound, and Kimi-Linear's without."""
    from nemo_automodel.components.models.kimi_k3 import model as k3
    from nemo_automodel.components.models.kimi_linear import model as linear

    module, config = (k3, k3.KimiK3TextConfig) if lower_bound else (linear, linear.KimiLinear48BConfig)
    attention = KIMI | {"gate_lower_bound": lower_bound}
    config = config(hidden_size=HIDDEN, num_hidden_layers=1, rms_norm_eps=EPS, linear_attn_config=attention)
    assert not module._FUSED_KDA_GATE_HAS_G_BIAS
    return built(module.KimiDeltaAttention, config, 0)


@needs("nemo_automodel")
def test_nemo_qwen(impl):
    """Packed, it needs causal-conv1d."""
    layer = nemo_qwen()
    assert_follows(qwen_formula, layer, layer, impl, packed=False)


@needs("nemo_automodel")
@pytest.mark.parametrize("lower_bound", [None, -5.0])
def test_nemo_kimi(impl, lower_bound):
    layer = nemo_kimi(lower_bound)
    assert_follows(partial(kimi_formula, lower_bound=lower_bound), layer, partial(layer, cu_seqlens=offsets()), impl)


@needs("nemo_automodel")
@with_ranks(2)
@on_ranks
def test_nemo_on_ranks(group, impl):
    from nemo_automodel.components.models.kimi_linear.cp import KimiPackedContext

    mesh, layer = DeviceMesh.from_group(group, DEVICE.type), nemo_qwen()
    layer._cp_mesh = mesh
    assert_ranks_follow(qwen_formula, layer, layer, impl, group, UNPACKED, zigzag=True)
    packing = KimiPackedContext(documents(), group.rank() * UNPACKED[1] // 2, cp_size=2)
    for lower_bound in None, -5.0:
        (layer := nemo_kimi(lower_bound))._cp_mesh = mesh
        formula = partial(kimi_formula, lower_bound=lower_bound)
        assert_ranks_follow(formula, layer, partial(layer, packed_context=packing), impl, group)


@pytest.mark.skipif(requirements.is_recent("transformers"), reason="tests/models has the recent releases")
@pytest.mark.parametrize("name", ["qwen3_next", "qwen3_5_text", "olmo_hybrid"])
def test_the_models_of_an_old_transformers(name, impl, monkeypatch):
    """They match the same model in transformers' own torch code."""
    from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM

    if name not in CONFIG_MAPPING:
        pytest.skip("this release lacks the model")
    if not hasattr(module := modeling(name.removesuffix("_text")), "chunk_gated_delta_rule"):
        pytest.skip("this release finds the ops as the recent ones do")
    sizes = {"vocab_size": 50, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    sizes |= {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "mlp_only_layers": [0, 1]}
    config = AutoConfig.for_model(name, **QWEN, **sizes, head_dim=HEAD, pad_token_id=0, eos_token_id=None)
    ours = built(AutoModelForCausalLM.from_config, config)
    for found in "FusedRMSNormGated", "ShortConvolution", "chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule":
        monkeypatch.setattr(module, found, None, raising=False)
    theirs, ids = built(AutoModelForCausalLM.from_config, config), torch.randint(1, 50, (2, 70), device=DEVICE)
    theirs.load_state_dict(ours.state_dict())

    def run(model):
        options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        return gradients(model, model(ids, labels=ids).loss), torch.stack(model.eval().generate(ids, **options).logits)

    with running(impl):
        grads, logits = run(ours)
    expected_grads, expected_logits = run(theirs)
    assert_gradients_agree(grads, expected_grads)
    assert_agree(logits, expected_logits)
