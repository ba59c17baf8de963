"""The part of Gluon that the kernels use, on top of Triton's interpreter.

Layouts mean nothing here, and copies and products end at once. So this checks a kernel's arithmetic and indices, and
only a GPU checks its layouts and barriers. test_offline.py compiles the kernels against the real Gluon.
"""

import functools
import importlib
import sys
import types
from unittest import mock

import triton
import triton.language as tl


class Shared:
    layout = None

    def __init__(self, dtype, shape, layout=None, value=None):
        self.dtype, self.shape, self.value, self.stages = dtype, shape, value, {}

    def load(self, layout):
        return self.value

    def store(self, value):
        self.value = value

    def permute(self, order):
        return Transposed(self)

    def reinterpret(self, dtype, shape, layout):
        """Only as blocks of columns."""
        blocks, rows, columns = shape
        return shared(tl.permute(tl.reshape(self.value, [rows, blocks, columns]), (1, 0, 2)))

    def slice(self, start, length):
        return shared(tl.reshape(self.value, [self.shape[0] // length, length])).index(start // length)

    def index(self, index):
        assert 0 <= int(index) < self.shape[0]
        if self.value is None:
            return self.stages.setdefault(int(index), Shared(self.dtype, self.shape[1:]))
        block = tl.full(self.value.shape[1:], 0, self.dtype)
        block.handle.data = self.value.handle.data[int(index)]
        return shared(block)


class Transposed(Shared):
    def __init__(self, tile):
        self.tile, self.dtype, self.shape = tile, tile.dtype, [tile.shape[1], tile.shape[0]]

    @property
    def value(self):
        return tl.trans(self.tile.value)

    def store(self, value):
        self.tile.store(tl.trans(value))


def shared(value):
    return Shared(value.dtype, value.shape, value=value)


def copy(tile, pointer, mask=None):
    tile.value = tl.load(pointer) if mask is None else tl.load(pointer, mask, 0.0)


def multiply(a, b, total, use_acc=True, is_async=False):
    return tl.dot(a.value if isinstance(a, Shared) else a, b.value, total if use_acc else None)


def assembly(code, constraints, args, dtype, is_pure, pack):
    if code.startswith("set.lt"):
        return (args[0].to(tl.float32) < args[1].to(tl.float32)).to(dtype)
    if "0xffff0000" in code:
        return args[0].to(dtype)
    if code.startswith("movmatrix"):
        return tl.permute(args[0], (0, 2, 1))
    assert "bar." in code, code


def jit(function, **options):
    function.__globals__["tl"] = tl  # The interpreter looks for it there.
    jitted = triton.jit(function, **options)

    def run_with_warps(*args, num_warps=4, **config):
        LANGUAGE.num_warps = lambda: num_warps
        return type(jitted).run(jitted, *args, num_warps=num_warps, **config)

    jitted.run = run_with_warps
    return jitted


def nothing(*args):
    return None


class Language(types.SimpleNamespace):
    def __getattr__(self, name):
        return nothing if name.endswith("Layout") else getattr(tl, name)


LANGUAGE = Language(
    shared_memory_descriptor=Shared,
    allocate_shared_memory=Shared,
    barrier=nothing,
    arange=lambda start, end, layout: tl.arange(start, end),
    zeros=lambda shape, dtype, layout: tl.full(shape, 0, dtype),
    zeros_like=lambda x: tl.full(x.shape, 0, x.dtype),
    to_tensor=lambda x: tl.core.to_tensor(x),
    convert_layout=lambda x, layout, assert_trivial=False: x,
    inline_asm_elementwise=assembly,
)
AMPERE = types.SimpleNamespace(
    async_copy=types.SimpleNamespace(async_load=copy, commit_group=nothing, wait_group=nothing),
    mma_v2=lambda *args: tl.dot(*args),
)
HOPPER = types.SimpleNamespace(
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
    }
    with mock.patch.dict(sys.modules, modules):
        return importlib.import_module("fla.ops.kernels.gluon")
