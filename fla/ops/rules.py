"""The recurrences, as values. For each token, with a state S of shape [K,V]:

S = decay * S;  S += k (write * v - erase * S^T k)^T;  o = S^T q
"""

from typing import NamedTuple


class Rule(NamedTuple):
    decay: str  # exp(g), with a g for each key "channel" or one for the "head"
    erase: str  # "beta", "none", or "channel": beta has a number for each key channel
    write: str  # "beta" or "one"

    # How the op finds q, k, g and beta from what it is given
    l2norm: bool = False
    gate: str = "none"  # "none", "softplus" or "bounded"
    lower_bound: float = 0.0
    beta_range: int = 0  # beta becomes beta_range * sigmoid(beta); 0 leaves it as it is

    @property
    def delta(self) -> bool:
        """Whether it erases, so that a chunk's tokens depend on each other and need the UT transform."""
        return self.erase != "none"

    def per_channel(self, K: int) -> bool:
        """Whether a chunk's work is by channel. A single key channel's decay is the head's."""
        return self.decay == "channel" and (K > 1 or self.erase == "channel")

    def simple(self, K: int) -> bool:
        """Whether tokens do no more to an old state than scale it, so that nothing has to be prepared."""
        return not (self.delta or self.per_channel(K))


KDA = Rule(decay="channel", erase="beta", write="beta")
GDN = Rule(decay="head", erase="beta", write="beta")
GLA = Rule(decay="head", erase="none", write="one")
CHANNEL_GLA = Rule(decay="channel", erase="none", write="one")
GDN2 = Rule(decay="channel", erase="channel", write="one")  # Its write gate is `Tensors.w`.
