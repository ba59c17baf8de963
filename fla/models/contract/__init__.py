"""The one contract through which the trainer and the evals drive any causal LM. They never ask what kind it is.

`driver.py` runs a model: its loss on packed documents, its blocks and its cache. `limits.py` says what a config allows,
`flops.py` counts a pass's work, `experts.py` finds the experts, `attention.py` finds whether our attention fits,
and `probe.py` checks what a token can see.
`configs.py`, `loading.py` and `saving.py` take a model from a user's keys or folder, and back to a folder.
"""

from fla.models.contract.configs import Vocabulary, build_config, fit_built_model, impl_of, section_of
from fla.models.contract.driver import Driver, Packing, drive
from fla.models.contract.flops import FlopCounter
from fla.models.contract.limits import limits_of
from fla.models.contract.loading import load_model, new_model, saved_config, with_fused_mixers

__all__ = [
    "Driver",
    "FlopCounter",
    "Packing",
    "Vocabulary",
    "build_config",
    "drive",
    "fit_built_model",
    "impl_of",
    "limits_of",
    "load_model",
    "new_model",
    "saved_config",
    "section_of",
    "with_fused_mixers",
]
