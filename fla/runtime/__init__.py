"""How kernels are compiled, launched and replayed. No other package uses a private name of torch or Triton.

`compiler`, `gluon` and `interpreter` import Triton, so only the kernels may import them.
"""
