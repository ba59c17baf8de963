"""`fla.patch`: our fused layer under the delta-rule mixers of transformers' own models."""

import functools
import re
from collections.abc import Iterator
from typing import Any, TypeVar

import transformers
from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GenericForSequenceClassification

from fla.layers.delta import DeltaLayer
from fla.models.adapters import introduce_to_peft
from fla.models.decoder import DeltaModel
from fla.models.patching.classes import foreign_methods, has_own_forward, install
from fla.models.patching.decoder import (
    MASKED,
    AttentionConfig,
    causal_lm_forward,
    classifier_forward,
    decoder_forward,
    softmax_layers,
)
from fla.models.patching.families import FAMILIES, is_stock, stock_mixer
from fla.models.patching.layer import Settings, mixer_forward, norm_forward
from fla.models.patching.probe import probe
from fla.modules.backend import IMPLS
from fla.ops import Impl
from fla.utils import check_choice

__all__ = ["patch"]

Model = TypeVar("Model", bound=nn.Module)
MIXER_NAME = re.compile("(DeltaNet|DeltaAttention|LinearAttention)$")


def patch(model: Model, *, impl: Impl | str | None = None) -> Model:
    """Run each Gated DeltaNet or KDA mixer of a transformers model as our fused layer, and keep packed documents apart.

    The model is changed in place and returned; its parameters, config and saved files stay as they are. A ValueError
    leaves it unchanged, and says that it has no such mixer, or one whose code is not what we know.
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
    for module, decoder in found:
        patch_mixer(module, impl)
        patch_decoder(decoder)
    decoders = {decoder for _, decoder in found}
    for outer in model.modules():
        if isinstance(outer, PreTrainedModel) and not decoders.isdisjoint(outer.modules()):
            if isinstance(outer, GenericForSequenceClassification):
                install(outer, classifier_forward)
            elif hasattr(outer, "lm_head"):
                install(outer, causal_lm_forward)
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


def patch_decoder(decoder: Any) -> None:
    install(decoder, decoder_forward)
    for layer in softmax_layers(decoder) if set(decoder.config.layer_types) <= MASKED else ():
        if is_stock(type(layer)) and layer.config is decoder.config:
            layer.config = AttentionConfig(decoder.config)


def patch_mixer(module: Any, impl: Impl | str | None) -> None:
    settings = Settings(FAMILIES[stock_mixer(type(module)).__name__], impl)  # type: ignore[union-attr]
    for part, forward in ((module, mixer_forward), *((norm, norm_forward) for norm in norms_of(module))):
        install(part, forward)
        part.fla_patch = settings  # type: ignore[assignment]
