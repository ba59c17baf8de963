"""Megatron-Core's GDN, GDN-2 and KDA layers on this package, alone and under its two kinds of context parallelism.

They run without Transformer Engine, on Megatron's plain linear layers and torch's norm.
"""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed import ProcessGroup

from tests.frameworks.common import (
    DEVICE,
    EPS,
    HEAD,
    HIDDEN,
    assert_ranks_follow,
    built,
    convolve,
    heads,
    name_the_device,
    needs,
    project,
    recurrence,
)
from tests.layers.common import rms_norm
from tests.ops import oracle
from tests.ops.cases import BOUNDS
from tests.ranks import on_ranks

pytestmark = [pytest.mark.slow, needs("megatron")]

OFFSETS, HEADS = [0, 12, 140, 160], 2  # Megatron cuts each document into two pieces for each rank.
KDA_OPTIONS = {"kda": {}, "two-stage kda": {"kda_two_stage_gates": True, "kda_safe_gate": True, "kda_lower_bound": -5}}
TOLERANCES = {"float32": 1e-3, "bfloat16": 2 * max(BOUNDS.values())}  # As for our own models


class Duplicated(nn.Linear):
    """The first stage of a gate, which only Transformer Engine's linear layer is built for."""

    def __init__(self, inputs, outputs, **_):
        super().__init__(inputs, outputs, bias=False)

    def forward(self, x):
        return super().forward(x), None


def build(kind, mode, group):
    from megatron.core.ops.norm.torch_norm import WrappedTorchNorm
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.ssm import gated_delta_net as layers
    from megatron.core.ssm.gated_delta_net.gdn2 import GatedDeltaNet2
    from megatron.core.ssm.kda_layer_config import KDALayerConfig
    from megatron.core.tensor_parallel import ColumnParallelLinear as Column
    from megatron.core.tensor_parallel import RowParallelLinear as Row
    from megatron.core.transformer import TransformerConfig

    options = {"num_layers": 1, "hidden_size": HIDDEN, "num_attention_heads": HEADS, "activation_func": F.silu}
    options |= {"linear_key_head_dim": HEAD, "linear_value_head_dim": HEAD, "linear_num_key_heads": HEADS}
    options |= {"normalization": "RMSNorm", "layernorm_epsilon": EPS, "perform_initialization": False}
    options |= {"context_parallel_size": group.size()}
    options |= {"linear_cp_mode": mode, "linear_cp_layout": "zigzag" if mode == "headwise" else "contiguous"}
    parts = {"in_proj": Column, "out_proj": Row, "out_norm": WrappedTorchNorm}
    groups = ProcessGroupCollection(tp=ProcessGroup(0, 1), cp=group)
    if kind in ("gdn", "gdn2"):
        config = TransformerConfig(**options, linear_num_value_heads=2 * HEADS if kind == "gdn" else HEADS)
        layer = layers.GatedDeltaNet if kind == "gdn" else GatedDeltaNet2
        return layer(config, layers.GatedDeltaNetSubmodules(**parts), pg_collection=groups)
    config = KDALayerConfig(**options, linear_num_value_heads=HEADS, **KDA_OPTIONS[kind])
    parts |= dict.fromkeys(("beta_proj", "f_b_proj", "g_b_proj"), Column)
    parts |= dict.fromkeys(("f_a_proj", "g_a_proj"), Duplicated)
    return layers.KimiDeltaAttention(config, layers.KimiDeltaAttentionSubmodules(**parts), pg_collection=groups)


def formula(kind, layer, x):
    q, k, v, *rest = project(x, layer.in_proj).split(layer.in_proj_split_sections, 2)
    q, k, v = convolve(torch.cat([q, k, v], 2), layer.conv1d).split(layer.in_proj_split_sections[:3], 2)
    if kind == "gdn":
        gate, beta, g = rest
        o, gate = recurrence(layer, q, k, v, g, beta), F.silu(gate)
    elif kind == "gdn2":
        gate, g, b, w = F.silu(rest[0]), *map(heads, rest[1:])
        g, qkv = oracle.gate(g, layer.A_log, layer.dt_bias), map(heads, (q, k, v))
        o = oracle.recurrence(*qkv, g, b=b.sigmoid(), w=w.sigmoid(), use_qk_l2norm_in_kernel=True)[0]
    else:
        g, gate = rest or (project(x, layer.f_a_proj, layer.f_b_proj), project(x, layer.g_a_proj, layer.g_b_proj))
        o = recurrence(layer, q, k, v, heads(g), project(x, layer.beta_proj), layer.config.kda_lower_bound)
        gate = gate.sigmoid()
    return project(rms_norm(o, layer.out_norm.weight, EPS).flatten(2) * gate, layer.out_proj)


def cases():
    for kind in "gdn", "gdn2", *KDA_OPTIONS:
        yield 1, kind, "headwise"
        yield 2, kind, "headwise"
        if kind in KDA_OPTIONS:
            yield 2, kind, "chunkwise"


@pytest.mark.parametrize("packed", [True, False], ids=["packed", "dense"])
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(("group", "kind", "mode"), list(cases()), indirect=["group"])
@on_ranks
def test_a_layer_follows_its_formula(group, kind, mode, dtype, packed, impl, monkeypatch):
    """With "headwise" each rank calls the plain ops on some heads, and with "chunkwise" it passes a `cp_context`."""
    from megatron.core.packed_seq_params import PackedSeqParams

    torch.compiler.reset()
    name_the_device(monkeypatch)
    layer = built(build, kind, mode, group)
    for name, parameter in layer.named_parameters():
        parameter.data = parameter.data.to(parameter.dtype if name in ("A_log", "dt_bias") else getattr(torch, dtype))
    offsets = OFFSETS if packed else [0, OFFSETS[-1]]
    on_device = torch.tensor(offsets, dtype=torch.int32, device=DEVICE)
    packing = PackedSeqParams(qkv_format="thd", cu_seqlens_q=on_device, cu_seqlens_kv=on_device) if packed else None

    def call(x):
        return layer(x.transpose(0, 1), None, packed_seq_params=packing)[0].transpose(0, 1)

    zigzag = mode == "headwise"
    assert_ranks_follow(partial(formula, kind), layer, call, impl, group, offsets, zigzag, TOLERANCES[dtype])
