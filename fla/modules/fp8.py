"""Train with the blocks' large matmuls in FP8: which layers those are, and their scales and copies between passes.

Activations and weights are e4m3 and gradients e5m2, each divided by one power of two. A weight's follows from its
maximum. The others must be known before their tensors are, so they follow from the maxima of the passes before.
"""

import contextlib
from collections.abc import Iterator, Sequence
from importlib.util import find_spec

import torch
from torch import Tensor, nn

from fla.modules.backend import kernels
from fla.modules.inputs import FP8_MULTIPLE, Joint, Maxima
from fla.modules.scaled import LAYERS, Fp8Linear
from fla.ops.availability import why_no_kernels
from fla.ops.backend import load_kernels
from fla.runtime import card

DECAY = 0.95  # Of a maximum's weight, in each pass
# The names of the layers and modules that find decays, betas and routes, and of the halves of low-rank pairs
GATES = {"gate", "gates", "router", "forget_gate", "shared_expert_gate", "in_proj_a", "in_proj_b", "in_proj_ba"}
GATES |= {f"{name}_proj" for name in ("a", "b", "dt", "f", "gk", "w", "f_a", "f_b", "g_a", "g_b")}
LARGE = {f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")}  # Whatever their shapes
NARROW = 8  # Any other matrix is narrow if one side is so many times the other.


def why_no_fp8(device: torch.device) -> str | None:
    """The CPU has it only in Triton's interpreter."""
    need = "FP8 needs an NVIDIA GPU of sm_89 or newer, such as an H100"
    if device.type != "cuda":
        is_interpreted = device.type == "cpu" and find_spec("triton") is not None and load_kernels().INTERPRETED
        return None if is_interpreted else f"{need}, and this run is on the {device.type.upper()}"
    if torch.version.hip or card.card_of(device).capability < 89:
        return f"{need}, and this run is on {torch.cuda.get_device_name(device)}"
    return (reason := why_no_kernels(device)) and f"FP8 needs the Triton kernels, and {reason}"


def large_layers(block: nn.Module) -> Iterator[tuple[str, nn.Linear]]:
    """With their names. A large matrix that FP8 cannot take is refused."""
    pairs = [x for x in block.modules() if type(x) is nn.Sequential and list(map(type, x)) == [nn.Linear] * 2]
    low_rank = {half for pair in pairs for half in pair}
    for path, module in block.named_modules(prefix=type(block).__name__):
        if GATES.intersection(names := path.split(".")) or module in low_rank:
            continue
        for name, weight in module.named_parameters(path, recurse=False):
            if weight.ndim < 2:
                continue
            short, long = sorted(weight.shape[-2:])
            if names[-1] not in LARGE and (short < FP8_MULTIPLE or NARROW * short <= long):
                continue
            if type(module) is not nn.Linear or "experts" in names:
                owner = "an expert's" if "experts" in names else f"in a {type(module).__name__}"
                raise ValueError(f"FP8 takes plain nn.Linear layers that read every token, and {name} is {owner}")
            if short % FP8_MULTIPLE or long % FP8_MULTIPLE:
                raise ValueError(
                    f"FP8 needs widths that are multiples of {FP8_MULTIPLE}, and {name} is {[*weight.shape]}"
                )
            yield path, module


class Fp8:
    """Puts the blocks' large linear layers in FP8, for the passes that run within `training_pass`.

    If the weights are whole, it keeps two FP8 copies of each. Otherwise, as under FSDP2, each use casts them anew.
    The first pass measures each tensor before it casts it. So no pass is thrown away, and a checkpoint needs no scales.
    That pass also allocates the copies, and cannot be captured in a CUDA graph.
    """

    def __init__(self, blocks: Sequence[nn.Module], device: torch.device, weights_are_whole: bool = True) -> None:
        if reason := why_no_fp8(device):
            raise ValueError(reason)
        self.names = {layer: name for block in blocks for name, layer in large_layers(block)}
        if not self.names:
            raise ValueError("FP8 is for the blocks' large nn.Linear layers, and these blocks have none")
        self.is_in_pass, self._are_whole = False, weights_are_whole
        self._joints: dict[tuple, Joint] = {}  # By the layers that share an input, without their weights
        # For each layer's input and gradient. Four places for each keep them all aligned, so a kernel has one variant.
        expected, seen = (torch.zeros(len(self.names), 2, 4, dtype=torch.float32, device=device) for _ in range(2))
        self._maxima = Maxima(expected, seen)
        for layer in self.names:
            layer.__class__, LAYERS[id(layer)] = Fp8Linear, layer  # type: ignore[assignment]
            vars(layer).update(fp8=self, key=torch.tensor([id(layer)], device="cpu"))

    def remove(self) -> None:
        """Make the layers plain again, which frees the copies."""
        for layer in self.names:
            layer.__class__ = nn.Linear
            del vars(layer)["fp8"], vars(layer)["key"]

    @contextlib.contextmanager
    def training_pass(self, weights_changed: bool) -> Iterator[None]:
        """Around a forward pass and its backward pass. If `weights_changed`, it first casts the layers' weights."""
        if self.is_in_pass:
            raise RuntimeError("an FP8 pass is running already: its scales must last until its backward pass ends")
        self._prepare(weights_changed)
        self.is_in_pass, known = True, len(self._joints)
        try:
            yield
        except BaseException:  # What it was to measure is measured by the next pass.
            self._joints = {layers: joint for layers, joint in self._joints.items() if not joint.measures}
            raise
        finally:
            self.is_in_pass = False
        if len(self._joints) > known:
            self._joints = {layers: joint._replace(measures=False) for layers, joint in self._joints.items()}
            if missed := self.names.keys() - {layer for layers in self._joints for layer in layers}:
                name = min(self.names[layer] for layer in missed)
                raise ValueError(f"{name} cannot run in FP8, because its block's forward pass does not call it")

    @torch.no_grad()
    def _prepare(self, weights_changed: bool) -> None:
        expected, seen = self._maxima
        # A pass that gave only zeros, or that overflowed, says nothing of the next.
        torch.where(seen.nan_to_num_(0, 0) > 0, torch.maximum(seen, DECAY * expected), expected, out=expected)
        seen.zero_()
        if weights_changed and self._are_whole:
            for layers, joint in self._joints.items():
                kernels().cast_weights(tuple(layer.weight for layer in layers), joint.copy, joint.largest, True)

    def joint(self, layers: tuple[Fp8Linear, ...], weights: tuple[Tensor, ...]) -> Joint:
        """What the kernels take for layers that share an input, with the weights that they have in this pass."""
        if layers not in self._joints:
            self._joints[layers] = self._new_joint(layers[0], weights)
        return self._joints[layers]._replace(weights=weights, is_trained=any(x.requires_grad for x in weights))

    @torch.no_grad()
    def _new_joint(self, first: Fp8Linear, weights: tuple[Tensor, ...]) -> Joint:
        expected, seen = (table[list(self.names).index(first)] for table in self._maxima)
        if seen.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("the first FP8 pass finds the scales, and must run before a CUDA graph is captured")
        largest, k = seen.new_zeros(1), kernels()
        copy = k.cast_weights(weights, k.new_weights(weights), largest, True) if self._are_whole else None
        return Joint((), copy, largest, Maxima(expected[0], seen[0]), Maxima(expected[1], seen[1]), True, True)
