"""`fla.patch`: our code under the parts of transformers' own delta-rule models."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import transformers
from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GenericForSequenceClassification

from fla.layers.delta import DeltaLayer
from fla.models.adapters import introduce_to_peft
from fla.models.decoder import DeltaModel
from fla.models.patching import parts
from fla.models.patching.classes import foreign_methods, has_own_forward, install
from fla.models.patching.decoder import MASKED, AttentionConfig, decoder_forward, multimodal_forward, softmax_layers
from fla.models.patching.families import FAMILIES, Settings, is_stock, stock_mixer
from fla.models.patching.heads import causal_lm_forward, classifier_forward
from fla.models.patching.layer import mixer_forward
from fla.models.patching.norms import norm_forward
from fla.models.patching.probe import probe, probe_part
from fla.models.patching.steps import PatchedStepper
from fla.modules.backend import IMPLS
from fla.ops import Impl
from fla.utils import check_choice

__all__ = ["patch"]

Model = TypeVar("Model", bound=nn.Module)
MIXER_NAME = re.compile("(DeltaNet|DeltaAttention|LinearAttention)$")
PARTS: dict[str, Callable] = {  # By how their classes' names end
    "RMSNorm": norm_forward,
    "MLP": parts.mlp_forward,
    "Attention": parts.attention_forward,
    "DecoderLayer": parts.block_forward,
}


def patch(model: Model, *, impl: Impl | str | None = None) -> Model:
    """Run a Gated DeltaNet or KDA model of transformers' on our code, and keep packed documents apart.

    That is its mixers and, where we know them, its norms, MLPs, softmax layers and loss. The model is changed in place
    and returned; its parameters, config and saved files stay as they are. A ValueError leaves it unchanged, and says
    that it has no such mixer, or one whose code is not what we know.
    """
    check_choice("impl", impl, IMPLS)
    if not isinstance(model, nn.Module):
        raise ValueError(f"fla.patch takes a loaded model, got {type(model).__name__}")
    found = list(find_mixers(model, None))
    if not found:
        is_ours = any(isinstance(module, DeltaLayer) for module in model.modules())
        hint = "fla's own layers are fused already" if is_ours else f"it knows {', '.join(FAMILIES)}"
        raise ValueError(f"{type(model).__name__} has no mixer of transformers' for fla.patch to replace: {hint}")
    probed: set[tuple] = set()
    for module, decoder in reversed(found):  # Older releases' OLMo asks the last mixer whether the cache is filled.
        try:
            check_mixer(module, decoder, probed)
        except Exception as error:  # Code that we do not know can fail in any way.
            name, release = type(module).__name__, transformers.__version__
            raise ValueError(f"fla.patch refuses {name} on transformers {release}: {error}") from error
    for module, _ in found:
        patch_mixer(module, impl)
    for decoder, settings in {decoder: module.fla_patch for module, decoder in found}.items():
        patch_decoder(decoder, settings)  # type: ignore[arg-type]
        for outer in (x for x in model.modules() if isinstance(x, PreTrainedModel) and decoder in x.modules()):
            if isinstance(outer, GenericForSequenceClassification):
                patch_part(outer, classifier_forward, settings)  # type: ignore[arg-type]
            elif hasattr(outer, "lm_head"):
                patch_part(outer, causal_lm_forward, settings)  # type: ignore[arg-type]
                vars(outer)["fla_stepper"] = PatchedStepper
            elif outer is not decoder and is_stock(type(outer)) and hasattr(outer.config, "vision_config"):
                patch_part(outer, multimodal_forward, settings)  # type: ignore[arg-type]
    introduce_to_peft(DeltaModel)
    return model


def find_mixers(module: nn.Module, decoder: PreTrainedModel | None) -> Iterator[tuple[nn.Module, Any]]:
    """Each that is a mixer or looks like one, with the innermost model that holds it."""
    looks_like_one = MIXER_NAME.search(type(module).__name__) and any(hasattr(x, "A_log") for x in module.modules())
    if stock_mixer(type(module)) or (looks_like_one and not isinstance(module, DeltaLayer)):
        yield module, decoder
    else:
        for child in module.children():
            yield from find_mixers(child, module if isinstance(module, PreTrainedModel) else decoder)


def norms_of(module: nn.Module) -> list[nn.Module]:
    """PEFT may have wrapped and copied the norm. One of another class is left as it is, and called."""
    return [x for x in module.modules() if is_stock(type(x)) and type(x).__name__.endswith("RMSNormGated")]


def check_mixer(module: Any, decoder: PreTrainedModel | None, probed: set[tuple]) -> None:
    if (kind := stock_mixer(type(module))) is None:
        raise ValueError(f"it is defined in {type(module).__module__}, and is none of {', '.join(FAMILIES)}")
    if decoder is None:
        raise ValueError("give the whole model, which has its config")
    if methods := foreign_methods(module, kind):
        raise ValueError(f"a subclass or another library has replaced its {' and '.join(methods)}")
    for part in (decoder, module, *norms_of(module)):
        if has_own_forward(part):
            raise ValueError(f"a forward was set on this {type(part).__name__}, and would be lost: patch before that")
    if module.activation not in ("silu", "swish"):
        raise ValueError(f"its convolution's activation is {module.activation!r}, and ours is silu")
    if (kind, decoder) not in probed:
        probe(kind, decoder.config, module.layer_idx, functools.partial(patch_mixer, impl="reference"))
        probed.add((kind, decoder))


def patch_decoder(decoder: Any, settings: Settings) -> None:
    patch_part(decoder, decoder_forward, settings)
    verdicts: dict[tuple, bool] = {}
    for module in list(decoder.modules()):
        kind = next(filter(is_stock, reversed(type(module).__mro__)), None)
        name = "" if kind is None else kind.__name__
        forward = next((forward for ending, forward in PARTS.items() if name.endswith(ending)), None)
        if (
            kind is None
            or forward is None
            or stock_mixer(kind)
            or has_own_forward(module)
            or foreign_methods(module, kind)
        ):
            continue
        if forward is parts.attention_forward and settings.family.attention is None:
            continue
        if "fla_patch" in vars(module):  # A second call may change `impl`.
            module.fla_patch = settings
            continue
        plain = (x for name, x in vars(module).items() if isinstance(x, str | float | int) and name != "layer_idx")
        key = kind, *plain, *map(type, module.children())
        if key not in verdicts:
            patch_twin = functools.partial(patch_part, forward=forward, settings=settings._replace(impl="reference"))
            verdicts[key] = probe_part(module, kind, patch_twin)
        if verdicts[key]:
            patch_part(module, forward, settings)
    for layer in softmax_layers(decoder) if set(decoder.config.layer_types) <= MASKED else ():
        if is_stock(type(layer)) and layer.config is decoder.config:
            layer.config = AttentionConfig(decoder.config)


def patch_mixer(module: Any, impl: Impl | str | None) -> None:
    settings = Settings(FAMILIES[stock_mixer(type(module)).__name__], impl)  # type: ignore[union-attr]
    patch_part(module, mixer_forward, settings)
    for norm in norms_of(module):
        patch_part(norm, norm_forward, settings)


def patch_part(module: Any, forward: Callable, settings: Settings) -> None:
    install(module, forward)
    module.fla_patch = settings
