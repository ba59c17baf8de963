"""Layers with a user's gates, and the model types made of them."""

import importlib
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

import fla
from tests.layers.common import assert_agree, assert_gradients_agree, gradients, lengthen_memory, rms_norm
from tests.models.common import tiny_model, tokens
from tests.ops import oracle
from tests.test_import import run as run_script

PAGE = (Path(__file__).parents[2] / "docs/variants.md").read_text()
MODULE, LOADING = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
SIZES = {"hidden_size": 32, "head_dim": 16, "num_heads": 2, "num_v_heads": 4, "expand_v": 2}
CHANNELS = {"beta": 4, "b": 64, "w": 128}


@pytest.fixture(scope="module")
def gdn2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("variant")
    (folder / "gdn2.py").write_text(MODULE)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        return importlib.import_module("gdn2")


def with_gates(kind, names, impl):
    torch.manual_seed(0)
    layer = kind(**SIZES, impl=impl)
    channels = CHANNELS | {"g": 64 if kind is fla.KimiDeltaAttention else 4}
    activations = dict.fromkeys(CHANNELS, nn.Sigmoid) | {"g": nn.LogSigmoid}
    layer.replace_gates(**{name: nn.Sequential(nn.Linear(32, channels[name]), activations[name]()) for name in names})
    return lengthen_memory(layer)


def formula(layer, x):
    def branch(name, heads):
        y = F.pad(getattr(layer, f"{name}_proj")(x).mT, (3, 0))
        return F.silu(F.conv1d(y, getattr(layer, f"{name}_conv1d").weight, groups=y.shape[1]).mT).unflatten(
            2, (heads, -1)
        )

    own, is_kda = {name: gate(x).unflatten(2, (4, -1)) for name, gate in layer.gates.items()}, hasattr(layer, "f_proj")
    if "g" not in own:
        own["g"] = oracle.gate(
            (layer.f_proj if is_kda else layer.a_proj)(x).unflatten(2, (4, -1)), layer.A_log, layer.dt_bias
        )
    beta = 1 if "b" in own else own["beta"] if "beta" in own else layer.b_proj(x).sigmoid()[..., None]
    qkv = branch("q", 2), branch("k", 2), branch("v", 4)
    o, _ = oracle.recurrence(
        *qkv,
        own["g"],
        b=own.get("b", beta),
        w=beta * own.get("w", torch.ones_like(qkv[2])),
        use_qk_l2norm_in_kernel=True,
    )
    o = rms_norm(o, layer.o_norm.weight, layer.o_norm.eps).flatten(2)
    return layer.o_proj(o * (torch.sigmoid if is_kda else F.silu)(layer.g_proj(x)))


@pytest.mark.parametrize("impl", [pytest.param("fused", marks=pytest.mark.slow), "reference"])
@pytest.mark.parametrize(
    ("kind", "names"),
    [
        (fla.KimiDeltaAttention, "b w"),
        (fla.KimiDeltaAttention, "b"),
        (fla.KimiDeltaAttention, "g"),
        (fla.GatedDeltaNet, "beta"),
        (fla.GatedDeltaNet, "g beta w"),
    ],
)
def test_a_layer_follows_its_gates_and_every_parameter_has_a_gradient(kind, names, impl, device):
    layer, exact = with_gates(kind, names.split(), impl).to(device), with_gates(kind, names.split(), None).double()
    x = torch.randn(2, 20, 32)
    actual, expected = layer(x.to(device))[0], formula(exact, x.double())
    assert_agree(actual, expected)
    assert_gradients_agree(gradients(layer, actual.sin().sum()), gradients(exact, expected.sin().sum()))


@pytest.mark.parametrize(
    ("kind", "options", "gates", "message"),
    [
        (fla.GatedDeltaNet, {}, {"b": nn.Identity()}, "needs KimiDeltaAttention"),
        (fla.KimiDeltaAttention, {}, {"b": nn.Identity(), "beta": nn.Identity()}, "takes the place of beta"),
        (fla.KimiDeltaAttention, {"lower_bound": -5}, {"g": nn.Identity()}, "lower_bound"),
        (fla.KimiDeltaAttention, {"allow_neg_eigval": True}, {"b": nn.Identity()}, "allow_neg_eigval"),
        (fla.KimiDeltaAttention, {}, {"w": torch.sigmoid}, "must be an nn.Module"),
        (
            fla.KimiDeltaAttention,
            {},
            {"w": nn.Identity()},
            r"the gate w must have shape \[1, 3, 128\], got \[1, 3, 32\]",
        ),
    ],
)
def test_refused_gates(kind, options, gates, message):
    layer = kind(**SIZES, **options)
    with pytest.raises(ValueError, match=message):
        layer.replace_gates(**gates)
        layer(torch.zeros(1, 3, 32))


def test_gates_are_replaced_once():
    with pytest.raises(ValueError, match="replaced already"):
        with_gates(fla.GatedDeltaNet, ["w"], None).replace_gates(g=nn.Identity())


def test_a_buffer_that_loading_would_lose_is_refused():
    gate = nn.Sequential(nn.Identity())
    gate[0].register_buffer("rate", torch.ones(1), persistent=False)
    with pytest.raises(ValueError, match=r"buffer 0\.rate of the gate g must be persistent"):
        fla.GatedDeltaNet(**SIZES).replace_gates(g=gate)


def test_refused_model_types(gdn2):
    with pytest.raises(ValueError, match="GDN2 is the layer of 'gdn2' already"):
        fla.register_model("gdn2-small", gdn2.GDN2, gate_rank=8)
    with pytest.raises(ValueError, match="model_type must be a name"):
        fla.register_model(None, gdn2.GDN2)
    for key in ("mode", "layer_idx"):
        with pytest.raises(ValueError, match=f"{key} cannot be a key"):
            fla.register_model("gdn2", gdn2.GDN2, **{key: 0})
    for name in ("kda", "llama"):
        with pytest.raises(ValueError, match=f"'{name}' is taken"):
            fla.register_model(name, gdn2.GDN2)
    for layer in (nn.Linear, fla.GatedDeltaNet, None):
        with pytest.raises(ValueError, match="your own subclass"):
            fla.register_model("mine", layer)


def tiny(device, auto_class=AutoModelForCausalLM, **options):
    torch.manual_seed(0)
    config = AutoConfig.for_model("gdn2", **SIZES, num_hidden_layers=2, vocab_size=50, gate_rank=8, **options)
    return lengthen_memory(auto_class.from_config(config)).to(device).eval()


def test_the_cache_padding_and_packing_are_inherited(gdn2, device):
    model, ids = tiny(device, attn={"layers": [1], "num_heads": 2}), torch.randint(50, (1, 12), device=device)
    whole, start = model(ids).logits, model(ids[:, :9], use_cache=True)
    steps = [model(token, past_key_values=start.past_key_values).logits for token in ids[:, 9:].split(1, 1)]
    assert_agree(torch.cat(steps, 1), whole[:, 9:])
    packed = model(
        torch.cat([ids[:, 3:8], ids], 1), cu_seqlens=torch.tensor([0, 5, 17], device=device), use_cache=False
    )
    assert_agree(packed.logits[:, 5:], whole)
    padded = model(F.pad(ids, (3, 0)), attention_mask=F.pad(torch.ones_like(ids), (3, 0)))
    assert_agree(padded.logits[:, 3:], whole)


def test_the_classes_are_the_modules(gdn2, device, tmp_path):
    model, ids = tiny(device), torch.randint(50, (1, 12), device=device)
    assert type(model) is gdn2.GDN2ForCausalLM and model.model.layers[0].attn.gates["w"][0].out_features == 8
    assert type(tiny(device, AutoModelForSequenceClassification).model) is gdn2.GDN2Model
    model.save_pretrained(tmp_path)
    for again in (AutoModelForCausalLM.from_pretrained(tmp_path).to(device), pickle.loads(pickle.dumps(model))):
        assert type(again) is type(model) and torch.equal(again(ids).logits, model(ids).logits)


RETENTION = """
import torch
import fla

class Decay(torch.nn.Module):
    def __init__(self, rates):
        super().__init__()
        self.factor = torch.nn.Parameter(torch.full((len(rates),), 3.0))
        self.register_buffer("rates", torch.tensor(rates))

    def forward(self, x):
        return (-self.factor * self.rates).expand(*x.shape[:2], -1)

class Retention(fla.GatedDeltaNet):
    def __init__(self, rates, **options):
        super().__init__(**options)
        self.replace_gates(g=Decay(rates))

fla.register_model("retention", Retention, rates=[0.5, 0.25, 0.125, 0.0], attn={"layers": [1], "num_heads": 2})
"""


def test_lists_and_dicts_as_defaults_and_a_gates_own_values(tmp_path, monkeypatch):
    (tmp_path / "retention.py").write_text(RETENTION)
    monkeypatch.syspath_prepend(tmp_path)
    module, sizes = importlib.import_module("retention"), SIZES | {"num_hidden_layers": 2, "vocab_size": 50}
    module.RetentionConfig(**sizes).attn["layers"].clear()
    module.RetentionForCausalLM(module.RetentionConfig(**sizes)).save_pretrained(tmp_path / "saved")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert model.config.layer_types == ["linear_attention", "full_attention"]
    assert model.model.layers[0].attn.gates["g"](torch.zeros(1, 1, 32)).tolist() == [[[-1.5, -0.75, -0.375, 0]]]


@pytest.mark.slow
def test_the_page_trains_reloads_and_generates(tmp_path):
    def run(*arguments):
        done = subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    (tmp_path / "gdn2.py").write_text(MODULE)
    run(*re.findall(r"```sh\npython (.*?)\n```", PAGE)[0].split(), "--steps", "30")
    (tmp_path / "gdn2.py").unlink()
    checks = "ids = tokenizer(open(argparse.__file__).read(500), return_tensors='pt').input_ids\n"
    checks += "assert model(ids, labels=ids).loss < 4 and model.config.gate_rank == 16"
    assert len(run("-c", f"import argparse\n{LOADING}{checks}").strip("\n")) > len("def ")


def test_a_variants_helper_files_are_saved(tmp_path):
    (source := tmp_path / "source").mkdir()
    (source / "helped_rank.py").write_text("RANK = 8\n")
    (source / "helped_gates.py").write_text(
        "import os, helped_rank as sizes; from torch import nn\ngate = lambda *x: nn.Linear(*x, bias=sizes.RANK)"
    )
    (source / "helped.py").write_text(
        "import fla\nfrom helped_gates import (\n    gate,\n)\nclass Helped(fla.GatedDeltaNet):\n"
        "    def __init__(self, **options):\n        super().__init__(**options)\n"
        "        self.replace_gates(beta=gate(self.hidden_size, self.num_v_heads))\n"
        "LM = fla.register_model('helped', Helped, hidden_size=8, head_dim=4, num_hidden_layers=1, vocab_size=9)\n"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(source)
        helped = importlib.import_module("helped")
        helped.LM(helped.HelpedConfig()).save_pretrained(tmp_path / "saved")
    load = "transformers.AutoModelForCausalLM.from_pretrained('saved', trust_remote_code=True)"
    script = (
        f"import sys, transformers; assert {load}.model.layers[0].attn.gates; sys.path.append('saved'); import helped"
    )
    run_script(script, tmp_path, HF_HOME=str(tmp_path))


def test_a_variants_own_keyword_reaches_it_in_a_hybrid():
    class Scaled(fla.KimiDeltaAttention):
        def forward(self, x, gain=1.0, **kwargs):
            return gain * super().forward(x, **kwargs)[0], None, None

    model, ids = tiny_model("kda-hybrid", "cpu"), tokens("cpu", 1, 5)
    with pytest.raises(TypeError, match="gain"):
        model(ids, gain=2.0)
    model.model.layers[1].attn.__class__ = Scaled
    assert not torch.equal(model(ids, gain=2.0).logits, model(ids).logits)
