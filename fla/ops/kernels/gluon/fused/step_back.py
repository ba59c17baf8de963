"""One chunk of the backward scan, as both backward kernels take it. It leaves dV, E and dS in shared memory.

E = Y (V - Kg S)    dV = Y^T (Aqw^T dO + Wd dS)    dS = decay dS + Qg^T dO - Kg^T dV
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fla.ops.kernels.configs import WIDE
from fla.ops.kernels.gluon.equations import scaled, start_error_grads, surprise_of
from fla.ops.kernels.gluon.products import finish, start_product, transposed
from fla.ops.kernels.gluon.tiles import Shared, product_layout, read

STATE = gl.constexpr(product_layout(WIDE, WIDE, 8))


class Values(NamedTuple):
    """The tiles that it reads and fills, besides Qg, Kg and Wd."""

    do: Any
    v: Any  # And then E
    dv: Any  # It may be Wd's.
    state: Any
    state_grad: Any
    scores: Any
    inverse: Any


@gluon.jit
def start_back(grad: gl.tensor, decay: gl.tensor, writes: Shared, y: Values, spec: gl.constexpr) -> tuple:
    """What needs only the keys. dS decays first: to read it while any product runs, ptxas would wait for that."""
    rounded = grad.to(spec.operand)
    grad *= decay[None, :]
    carried = start_product(rounded, transposed(writes), spec)
    y.state_grad.store(rounded)
    return grad, carried


@gluon.jit
def finish_back(
    grad: gl.tensor,
    carried: gl.tensor,
    queries: Shared,
    keys: Shared,
    factors: "tuple",
    y: Values,
    along_state: Shared,
    spec: gl.constexpr,
) -> gl.tensor:
    """dS, once it is through `finish`. `along_state` may take each value's part of S.dS, with the decay."""
    to_qg, to_kg, to_wd = factors
    carried = finish((carried,), spec)[0]
    total = start_error_grads(transposed(y.do), y.scores, carried, to_wd, spec)
    predicted = start_product(y.state, transposed(keys), spec)
    if along_state is not None:
        along_state.store(gl.sum(grad * read(y.state), 1))
    do = transposed(y.do) if spec.per_channel else scaled(read(transposed(y.do)), to_qg, spec)
    grad = start_product(do, queries, spec, grad)
    total, predicted = finish((total, predicted), spec, but=1)
    dv = start_product(total, y.inverse, spec)
    errors = start_product(surprise_of(read(transposed(y.v)), predicted, to_kg, spec), transposed(y.inverse), spec)
    grad, dv = finish((grad, dv), spec, but=1)
    grad = start_product(scaled(-dv, to_kg, spec), keys, spec, grad)
    transposed(y.dv).store(dv.to(spec.operand))
    transposed(y.v).store(finish((errors,), spec, but=1)[0].to(spec.operand))
    return grad
