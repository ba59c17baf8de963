"""The frameworks' GDN and KDA layers as formulas in float64, and the comparison with them."""

import contextlib
import importlib
import inspect
import itertools
from importlib.util import find_spec

import pytest
import torch
import torch.nn.functional as F

import fla.modules.backend
from fla.ops import dispatch, gates
from fla.ops.backend import resolve_impl
from tests.layers.common import assert_gradients_agree, gradients, rms_norm
from tests.modules.test_convolution import assert_same_with_gradients
from tests.ops import oracle
from tests.ops.cases import upstream
from tests.ranks import joined

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
OFFSETS, HIDDEN, HEAD, EPS = [0, 9, 75, 80], 32, 16, 1e-5
UNPACKED = [0, OFFSETS[-1]]
QWEN = {"hidden_size": HIDDEN, "rms_norm_eps": EPS, "dtype": torch.float32}
QWEN |= {"linear_key_head_dim": HEAD, "linear_value_head_dim": HEAD}
QWEN |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
KIMI = {"short_conv_kernel_size": 4, "head_dim": HEAD, "num_heads": 2, "kda_layers": [1], "full_attn_layers": []}


def needs(framework):
    return pytest.mark.skipif(find_spec(framework) is None, reason=f"needs {framework}")


def offsets():
    return torch.tensor(OFFSETS, dtype=torch.int32, device=DEVICE)


def positions():
    return torch.cat([torch.arange(end - start) for start, end in itertools.pairwise(OFFSETS)]).to(DEVICE)[None]


def documents():
    """Each token's, counted from 1."""
    return (positions() == 0).cumsum(1)


def modeling(name):
    """A modeling file of transformers, whose older releases look for `fla` only if there is a GPU."""
    from transformers.utils import import_utils

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(import_utils, "is_torch_cuda_available", lambda: True)
        assert inspect.unwrap(import_utils.is_flash_linear_attention_available)()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(import_utils, "is_flash_linear_attention_available", lambda: True)
        return importlib.import_module(f"transformers.models.{name}.modeling_{name}")


def name_the_device(monkeypatch):
    """The frameworks put their tensors on the current GPU."""
    if DEVICE.type == "cpu":
        monkeypatch.setattr(torch.cuda, "current_device", lambda: DEVICE)


def built(kind, *args):
    """With weights that leave no part idle, and a memory that outlasts a document."""
    with pytest.MonkeyPatch.context() as patch:
        name_the_device(patch)
        layer = kind(*args).to(DEVICE, torch.float32)
    torch.manual_seed(0)
    for name, parameter in layer.named_parameters():
        parameter.data.copy_(torch.empty(parameter.shape).normal_(-2 if name.endswith("A_log") else 0, 0.3))
    return layer


@contextlib.contextmanager
def running(impl):
    """The frameworks pass no `impl`, so this chooses for them. It fails if they call none of our ops."""
    calls = []
    with pytest.MonkeyPatch.context() as patch:
        for module in fla.modules.backend, gates:
            patch.setattr(module, "resolve_impl", lambda _, device: resolve_impl(impl, device))
        patch.setattr(dispatch, "resolve_impl", lambda _, device: calls.append(device) or resolve_impl(impl, device))
        yield
    assert calls


def project(x, *linears):
    for linear in linears:
        x = x @ linear.weight.double().T
    return x


def convolve(x, convolution):
    weight = convolution.weight.double()
    return F.silu(F.conv1d(F.pad(x.mT, (weight.shape[2] - 1, 0)), weight, groups=len(weight)).mT)


def heads(x):
    return x.unflatten(2, (-1, HEAD))


def recurrence(layer, q, k, v, g, beta, lower_bound=None):
    gate = {"A_log": layer.A_log.double().flatten(), "dt_bias": layer.dt_bias.double(), "lower_bound": lower_bound}
    options = dict.fromkeys(("use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel"), True)
    return oracle.recurrence(heads(q), heads(k), heads(v), g, beta, **gate, **options)[0]


def qwen_formula(layer, x):
    q, k, v = convolve(project(x, layer.in_proj_qkv), layer.conv1d).split([2 * HEAD, 2 * HEAD, 4 * HEAD], 2)
    o = recurrence(layer, q, k, v, project(x, layer.in_proj_a), project(x, layer.in_proj_b))
    return project(rms_norm(o, layer.norm.weight, EPS).flatten(2) * F.silu(project(x, layer.in_proj_z)), layer.out_proj)


def kimi_formula(layer, x, lower_bound=None):
    q, k, v = (convolve(project(x, getattr(layer, f"{c}_proj")), getattr(layer, f"{c}_conv1d")) for c in "qkv")
    g, beta = heads(project(x, layer.f_a_proj, layer.f_b_proj)), project(x, layer.b_proj)
    o = rms_norm(recurrence(layer, q, k, v, g, beta, lower_bound), layer.o_norm.weight, EPS).flatten(2)
    return project(o * project(x, layer.g_a_proj, layer.g_b_proj).sigmoid(), layer.o_proj)


def by_document(formula, layer, x, offsets):
    return torch.cat([formula(layer, piece) for piece in x.double().tensor_split(offsets[1:-1], 1)], 1)


def assert_follows(formula, layer, call, impl, packed=True):
    """The output of `call(x)`, and the gradients of x and of every parameter."""
    x = torch.randn(1 if packed else 2, OFFSETS[-1], HIDDEN, device=DEVICE, requires_grad=True)
    want = by_document(formula, layer, x, OFFSETS if packed else UNPACKED)
    with running(impl):
        assert_same_with_gradients([call(x)], [want], [x, *layer.parameters()], 1e-4)


def tokens_of_ranks(offsets, ranks, zigzag):
    """[ranks, T / ranks]. In a zigzag, rank r holds the rth piece from each end of every document."""
    if not zigzag:
        return torch.arange(offsets[-1]).view(ranks, -1)
    documents = (torch.arange(*ends).view(2 * ranks, -1) for ends in itertools.pairwise(offsets))
    return torch.cat([y for pieces in documents for y in (pieces[:ranks], pieces[ranks:].flip(0))], 1)


def assert_ranks_follow(formula, layer, call, impl, group, offsets=OFFSETS, zigzag=False, tolerance=1e-3):
    """The same, where each rank calls with its share of the tokens."""
    like = next(y for y in layer.parameters() if y.ndim == 2).new_empty(1, offsets[-1], HIDDEN)
    whole, dy, tokens = upstream(like, 1), upstream(like, 2), tokens_of_ranks(offsets, group.size(), zigzag)

    def results(function, x, dy):
        y = function(x.requires_grad_())
        return gradients(layer, (y * dy).sum()) | {"y": y, "dx": x.grad}

    with running(impl):
        own = tokens[group.rank()]
        got = joined(group, results(call, whole[:, own], dy[:, own]), ("y", "dx"))
    want = results(lambda x: by_document(formula, layer, x, offsets), whole, dy)
    want |= {name: want[name][:, tokens.flatten()] for name in ("y", "dx")}
    assert_gradients_agree(got, want, tolerance)
