"""Compile the kernels for a card without having it, and print what each needs.

python -m tests.ops.offline 90 kda --K 128 --V 128 --dtype bfloat16
"""

import argparse
import contextlib
import os
import re
import subprocess
import sys
import tempfile
from unittest import mock

os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ.pop("TRITON_INTERPRET", None)

import torch
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.runtime import jit

from fla import KDAConfig, KDAForCausalLM
from fla.ops import kernels
from fla.ops.kernels import configs
from tests.ops.cases import RULES, draw, op, results

SHARED_KIB = {80: 163, 90: 227, 100: 227, 120: 99}
TENSOR_MEMORY_COLUMNS = 512


@contextlib.contextmanager
def compiling_for(card):
    """Every launch compiles and does not run. Yields the kernels by hash."""
    compiled, run = {}, jit.JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        kernel = run(self, *args, warmup=True, **kwargs)
        compiled[kernel.hash] = kernel

    driver = mock.Mock()
    driver.active.get_current_target.return_value = GPUTarget("cuda", card.capability, 32)
    with (
        mock.patch.object(jit, "driver", driver),
        mock.patch.object(jit.JITFunction, "run", compile_only),
        mock.patch.object(configs, "card_of", return_value=card),
        mock.patch.object(kernels, "INTERPRETED", True),
    ):
        yield compiled


def registers_and_spills(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        report = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return re.search(r"REG:(\d+) STACK:(\d+)", report).groups()


def run_modules(dtype):
    """A block with its loss, packed and cached, and then a step of decoding."""
    sizes = {"hidden_size": 1024, "num_heads": 8, "num_hidden_layers": 1, "use_l2warp": True}
    model, ids = KDAForCausalLM(KDAConfig(**sizes, impl="fused")).to(dtype), torch.ones(1, 20, dtype=torch.long)
    output = model(ids, labels=ids, cu_seqlens=torch.tensor([0, 20]), use_cache=True)
    output.loss.backward()
    with torch.no_grad():
        model(ids[:, :1], past_key_values=model(ids).past_key_values)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("card", type=int, choices=SHARED_KIB)
    parser.add_argument("rules", nargs="+", choices=[*RULES, "modules"])
    parser.add_argument("--K", type=int, default=128)
    parser.add_argument("--V", type=int, default=128)
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32", "tf32"])
    parser.add_argument("--chunk-size", type=int, default=64)
    parser.add_argument("--narrow", action="store_true", help="the scans' configuration for few sequences")
    args = parser.parse_args()
    torch.set_float32_matmul_precision("high" if args.dtype == "tf32" else "highest")
    dtype = torch.float32 if args.dtype == "tf32" else getattr(torch, args.dtype)
    card = configs.Card(args.card, 10**6 if args.narrow else 1, SHARED_KIB[args.card] * 1024)
    with compiling_for(card) as compiled:
        if "modules" in args.rules:
            run_modules(dtype)
        for rule in filter(RULES.__contains__, args.rules):
            x = draw(rule, K=args.K, V=args.V, dtype=dtype, raw=True, offsets=[0, 130])
            results(op(rule, impl="fused", chunk_size=args.chunk_size, split_size=64), x)
            op(rule, "fused_recurrent", impl="fused")(**x)
    too_large = []
    for kernel in compiled.values():
        meta, (registers, spills) = kernel.metadata, registers_and_spills(kernel)
        print(
            f"{meta.name:24}{meta.num_warps} warps {registers:>4} regs {spills:>5} B spilled {meta.shared:>7} B shared"
        )
        if meta.shared > card.shared_memory or (getattr(meta, "tmem_size", 0) or 0) > TENSOR_MEMORY_COLUMNS:
            too_large.append(meta.name)
    sys.exit(f"too large for sm_{args.card}: {too_large}" if too_large else 0)


if __name__ == "__main__":
    main()
