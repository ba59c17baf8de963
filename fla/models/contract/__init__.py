"""The one contract through which the trainer and the evals drive any causal LM. They never ask what kind it is.

`driver.py` runs a model: its loss on packed documents, its blocks and its cache. `limits.py` says what a config allows,
`flops.py` counts a pass's work, `experts.py` finds the experts, and `probe.py` tries out code that we do not know.
`configs.py`, `loading.py` and `saving.py` take a model from a user's keys or folder, and back to a folder, to
whose config `engines.py` adds what inference engines read.
"""

from fla.models.contract.driver import Driver, Packing, drive

__all__ = ["Driver", "Packing", "drive"]
