"""transformers' delta-rule mixers, as data: where each keeps what our code needs."""

from typing import NamedTuple

from fla.ops import Impl
from fla.ops.rules import GDN, KDA, Rule


class Family(NamedTuple):
    rule: Rule
    heads: tuple[str, str, str, str]  # The mixer's attributes for H, HV, K and V
    # Each linear layer, or low-rank pair, with what it gives side by side: q, k, v, g, beta or the output's gate
    projections: dict[str, str]
    norm: str = "o_norm"
    output: str = "o_proj"
    by_head: bool = False  # Whether a joint projection gives all of one key head's parts before the next head's
    doubles_beta: str | None = None  # The mixer's flag for a beta in (0, 2)
    decay: str | None = None  # The submodule that has g's projection, A_log and dt_bias, if the mixer has not
    lower_bound: str | None = None  # Its attribute for g's bound, which may be None
    is_bounded: str | None = None  # Its flag, if the bound needs one
    # The decoder's other parts. Each keeps its own code unless the probe finds that ours computes the same.
    centred_norms: bool = False  # Whether its RMSNorms multiply by 1 + weight and have `eps`, not `variance_epsilon`
    # Its softmax layers: "plain" norms each head of q and k, "gated" also takes a gate from q_proj, and "normed whole"
    # norms them before they are cut into heads. None for any other kind, such as latent or sparse attention
    attention: str | None = None


GROUPED = "num_k_heads", "num_v_heads", "head_k_dim", "head_v_dim"
EQUAL = "num_heads", "num_heads", "head_dim", "head_dim"
APART = {"q_proj": "q", "k_proj": "k", "v_proj": "v", "b_proj": "beta"}

OLMO = Family(
    GDN, GROUPED, APART | {"a_proj": "g", "g_proj": "gate"}, doubles_beta="allow_neg_eigval", attention="normed whole"
)
QWEN = Family(
    GDN,
    GROUPED,
    {"in_proj_qkv": "q k v", "in_proj_z": "gate", "in_proj_b": "beta", "in_proj_a": "g"},
    norm="norm",
    output="out_proj",
    centred_norms=True,
    attention="gated",
)
QWEN_NEXT = QWEN._replace(projections={"in_proj_qkvz": "q k v gate", "in_proj_ba": "beta g"}, by_head=True)
QWEN_SPARSE, LARA = QWEN._replace(attention=None), QWEN._replace(centred_norms=False, attention="plain")
KIMI = Family(KDA, EQUAL, APART | {"f_a_proj f_b_proj": "g", "g_a_proj g_b_proj": "gate"}, decay="forget_gate")
GLM = KIMI._replace(lower_bound="safe_gate_lower_bound")
BAILING = KIMI._replace(
    projections=APART | {"f_proj": "g", "g_proj": "gate"}, lower_bound="lower_bound", is_bounded="safe_gate"
)

FAMILIES = {
    "BailingHybridDeltaAttention": BAILING,
    "Glm5NextTextLinearAttention": GLM,
    "KimiLinearDeltaAttention": KIMI,
    "LaraMiniGatedDeltaNet": LARA,
    "OlmoHybridGatedDeltaNet": OLMO,
    "Qwen3NextGatedDeltaNet": QWEN_NEXT,
    "Qwen3_5GatedDeltaNet": QWEN,
    "Qwen3_5MoeGatedDeltaNet": QWEN,
    "Qwen4ExpTextGatedDeltaNet": QWEN_SPARSE,
    "Qwen4MoeTextGatedDeltaNet": QWEN_SPARSE,
    "Qwen4TextGatedDeltaNet": QWEN_SPARSE,
}


class Settings(NamedTuple):
    """Each patched module has these as its `fla_patch`."""

    family: Family
    impl: Impl | str | None


def is_stock(kind: type) -> bool:
    """Whether the class is one of transformers' own."""
    return kind.__module__.startswith("transformers.models.")


def stock_mixer(kind: type) -> type | None:
    """The class in `FAMILIES` that this one is, or derives from."""
    return next((base for base in reversed(kind.__mro__) if is_stock(base) and base.__name__ in FAMILIES), None)
