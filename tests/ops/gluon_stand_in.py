"""The part of Gluon that the kernels use, on top of Triton's interpreter.

Layouts mean nothing here, and copies and products end at once. So this checks a kernel's arithmetic and indices, and
the signals between its roles, each of which is a thread. Only a GPU checks its layouts and barriers. test_offline.py
compiles the kernels against the real Gluon.
"""

import functools
import importlib
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import triton
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from fla.runtime.interpreter import as_float32

TURN = threading.Condition()  # The roles run one at a time, each until it has to wait.
ROLE = threading.local()


def tensor_of(data, dtype):
    return tl.tensor(TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)))


class Shared:
    """A view of an array, which starts as NaN."""

    layout = None

    def __init__(self, dtype, data):
        self.dtype, self.data, self.shape = dtype, data, list(data.shape)

    def load(self, layout=None):
        return tensor_of(self.data.copy(), self.dtype)

    def store(self, value):
        assert (value.dtype, value.handle.data.shape) == (self.dtype, self.data.shape)
        self.data[...] = value.handle.data

    def permute(self, order):
        return Shared(self.dtype, self.data.transpose(order))

    def reinterpret(self, dtype, shape, layout):
        """Only as blocks of columns."""
        *_, blocks, rows, columns = shape = list(map(int, shape))
        return Shared(dtype, self.data.reshape(rows, blocks, columns).swapaxes(0, 1)[(None,) * (len(shape) - 3)])

    def slice(self, start, length):
        return Shared(self.dtype, self.data[int(start) : int(start) + int(length)])

    def index(self, index):
        assert 0 <= int(index) < self.shape[0]
        return Shared(self.dtype, self.data[int(index)])


def allocate(dtype, shape, layout, value=None):
    data = np.zeros(list(map(int, shape)), tl.full([1], 0, dtype).handle.data.dtype)
    data.view(np.uint8)[...] = 255
    tile = Shared(dtype, data)
    if value is not None:
        tile.store(value)
    return tile


def copy(tile, pointer, mask=None):
    tile.store(tl.load(pointer) if mask is None else tl.load(pointer, mask, 0.0))


class Signal:
    """An mbarrier, whose 64 bits hold these four numbers."""

    def __init__(self, place):
        self.numbers = place.data.view(np.int16)

    def init(self, givers):
        self.numbers[:] = 0, givers, givers, 0

    def change(self, given=0, owed=0):
        """`owed` counts bytes by the 16."""
        phase, givers, missing, debt = self.numbers + np.array([0, 0, -given, owed])
        assert missing >= 0
        self.numbers[:] = (phase, givers, missing, debt) if missing or debt else (1 - phase, givers, givers, 0)
        TURN.notify_all()

    def wait(self, phase):
        assert TURN.wait_for(lambda: ROLE.failed or self.numbers[0] != int(phase), timeout=120), "no signal came"
        if ROLE.failed:
            raise threading.BrokenBarrierError


def specialize(roles, warps, registers):
    failed = []

    def play(role, count):
        ROLE.warps, ROLE.failed = int(count), failed
        with TURN, np.errstate(all="ignore"):
            try:
                role[0](*role[1])
            except Exception as error:
                failed.append(error)
                TURN.notify_all()

    with ThreadPoolExecutor(len(roles)) as pool:
        plays = [pool.submit(play, *each) for each in zip(roles, [ROLE.warps, *warps], strict=True)]
        while not all(future.done() for future in plays):
            TURN.wait(0.01)
    if failed:
        raise failed[0]


class Described:
    def __init__(self, base, shape, strides, block_shape, layout):
        self.base, self.shape, self.strides = base, shape, strides
        assert base.data_ptr() % 16 == 0 and all(stride % 8 == 0 for stride in strides[:-1])


def box(x, corner, tile):
    """Pointers, and which of them are inside the described tensor."""
    indices = [int(start) + index for start, index in zip(corner, np.indices(tile.shape), strict=True)]
    at = x.base.data_ptr() + 2 * sum(index * stride for index, stride in zip(indices, x.strides, strict=True))
    inside = np.all([(index >= 0) & (index < size) for index, size in zip(indices, x.shape, strict=True)], 0)
    return tensor_of(at.astype(np.uint64), tl.pointer_type(tile.dtype)), tensor_of(inside, tl.int1)


def copy_in(described, corner, signal, tile):
    copy(tile, *box(described, corner, tile))
    Signal(signal).change(owed=-tile.data.nbytes // 16)


def copy_out(described, corner, tile):
    at, inside = box(described, corner, tile)
    tl.store(at, tile.load(), inside)


def multiply(a, b, total, use_acc=True, is_async=False):
    """It adds 16 terms at a time, as the tensor cores do, so a product in blocks has the bits of a whole one."""
    a, b = (as_float32((x.load() if isinstance(x, Shared) else x).handle).data.astype(np.float64) for x in (a, b))
    total = total.handle.data if use_acc else np.float32(0)
    for first in range(0, len(b), 16):
        total = (total + a[:, first : first + 16] @ b[first : first + 16]).astype(np.float32)
    return tensor_of(total, tl.float32)


def assembly(code, constraints, args, dtype, is_pure, pack):
    if code.startswith("set.lt"):
        return (args[0].to(tl.float32) < args[1].to(tl.float32)).to(dtype)
    if "set.lt" in code:
        return tl.where(args[0] < args[1], args[2], 0.0).to(dtype)
    if "ctaid.y" in code:
        return tl.program_id(1)
    if "0xffff0000" in code or code.startswith("cvt"):
        return args[0].to(dtype)
    if code.startswith("movmatrix"):
        return tl.permute(args[0], (0, 2, 1))
    assert "bar." in code or "prefetch" in code, code


def jit(function, **options):
    function.__globals__["tl"] = tl  # The interpreter looks for it there.
    jitted = triton.jit(function, **options)

    def run_with_warps(*args, num_warps=4, **config):
        ROLE.warps, ROLE.failed = num_warps, []
        with TURN:
            return type(jitted).run(jitted, *args, num_warps=num_warps, **config)

    jitted.run = run_with_warps
    return jitted


def nothing(*args, **options):
    return None


class Language(types.SimpleNamespace):
    def __getattr__(self, name):
        return nothing if name.endswith("Layout") else getattr(tl, name)


LANGUAGE = Language(
    shared_memory_descriptor=Shared,
    allocate_shared_memory=allocate,
    warp_specialize=specialize,
    num_warps=lambda: ROLE.warps,
    barrier=nothing,
    arange=lambda start, end, layout: tl.arange(start, end),
    zeros=lambda shape, dtype, layout: tl.full(shape, 0, dtype),
    full=lambda shape, value, dtype, layout: tl.full(shape, value, dtype),
    zeros_like=lambda x: tl.full(x.shape, 0, x.dtype),
    to_tensor=lambda x: tl.full([], x, tl.int1 if x is True else tl.int32),
    convert_layout=lambda x, layout, assert_trivial=False: x,
    inline_asm_elementwise=assembly,
)
AMPERE = types.SimpleNamespace(
    async_copy=types.SimpleNamespace(async_load=copy, commit_group=nothing, wait_group=nothing),
    mma_v2=lambda *args: tl.dot(*args),
)
HOPPER = types.SimpleNamespace(
    mbarrier=types.SimpleNamespace(
        MBarrierLayout=nothing,
        init=lambda place, givers: Signal(place).init(int(givers)),
        expect=lambda place, size: Signal(place).change(given=1, owed=int(size) // 16),
        arrive=lambda place: Signal(place).change(given=1),
        wait=lambda place, phase: Signal(place).wait(phase),
    ),
    tma=types.SimpleNamespace(
        tensor_descriptor=Described, async_load=copy_in, async_store=copy_out, store_wait=nothing
    ),
    fence_async_shared=nothing,
    warpgroup_mma=multiply,
    warpgroup_mma_wait=lambda pending, products: products[0] if len(products) == 1 else products,
)


@functools.cache
def load_gluon():
    """The kernels, bound to this module in Gluon's place."""
    tl.block_type.layout = None
    tl.condition.__bool__ = lambda self: bool(self.condition)
    triton.runtime.jit.type_canonicalisation_dict["gl.constexpr"] = "constexpr"  # 3.6 goes by an annotation's text.
    gluon = types.SimpleNamespace(jit=jit, constexpr_function=triton.constexpr_function, language=LANGUAGE)
    modules = {
        "triton.experimental": types.SimpleNamespace(gluon=gluon),
        "triton.experimental.gluon": gluon,
        "triton.experimental.gluon.language.nvidia": types.SimpleNamespace(ampere=AMPERE, hopper=HOPPER),
        "triton.experimental.gluon.language.nvidia.ampere": AMPERE,
        "triton.experimental.gluon.language.nvidia.hopper": HOPPER,
        "triton.experimental.gluon.nvidia.hopper": types.SimpleNamespace(TensorDescriptor=Described),
    }
    with mock.patch.dict(sys.modules, modules):
        return importlib.import_module("fla.ops.kernels.gluon")
