"""Compile the kernels for cards without having them, and print what each needs. Fails if one needs too much.

python -m tests.ops.offline 80,90 kda --K 128 --V 128 --dtype bfloat16
"""

import argparse
import contextlib
import os
import re
import subprocess
import sys
import tempfile
import types
from unittest import mock

os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ.pop("TRITON_INTERPRET", None)

import torch
import triton
from triton import knobs
from triton.backends.compiler import GPUTarget

from benchmarks.sides import ROOT, import_ops

if __name__ == "__main__":
    import_ops(ROOT)  # Importing transformers would take a quarter of a short run.

from fla.ops import fusing, kernels
from fla.ops.kernels.configs import RELAY_TOKENS
from fla.runtime import card as cards
from fla.runtime import compiler
from tests.ops.cases import RULES, draw, op, results
from tests.other_card import SHARED_KIB

TENSOR_MEMORY_COLUMNS = 512
MAX_SPILLED = 4096  # Bytes a thread, in a kernel for 16-bit inputs


def card_named(capability, multiprocessors=1):
    return cards.Card(capability, multiprocessors, SHARED_KIB[capability] * 1024)


def unscaled_mm(a, b, *scales, output_dtype, **options):
    """torch 2.11 has no product in FP8 on a CPU."""
    return (a.float() @ b.float()).to(output_dtype)


@contextlib.contextmanager
def compiling_for(card, cuda=(13, 0)):
    """Every launch compiles and does not run. Yields the kernels by hash. `cuda` is the driver's version."""
    compiled, run = {}, triton.JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        kernel = run(self, *args, warmup=True, **kwargs)
        compiled[kernel.hash] = kernel

    driver = types.SimpleNamespace(
        get_current_device=lambda: (card.capability, cuda),
        get_current_stream=lambda device: None,
        get_current_target=lambda: GPUTarget("cuda", card.capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    compiler.miscompiles_wgmma.cache_clear()
    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(compiler, "driver_version", lambda: cuda),
        mock.patch.object(cards, "card_of", lambda device: card),
        mock.patch.object(kernels, "INTERPRETED", True),
        mock.patch.object(torch.nn.functional, "scaled_mm", unscaled_mm),
    ):
        yield compiled


def dump(kernel, flag):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return subprocess.check_output([knobs.nvidia.cuobjdump.path, flag, file.name], text=True)


def read_binary(kernel, flag, pattern):
    return re.search(pattern, dump(kernel, flag)).groups()


def waits_after_each_product(kernel):
    code = dump(kernel, "-sass")
    return code.count("WARPGROUP.DEPBAR") > code.count("HGMMA") / 2


def reads_unwritten_register(kernel):
    """For a kernel without loops. `casts.narrow` says how ptxas comes to do so."""
    written = set()
    for name, operands in re.findall(r"/\*[0-9a-f]{4}\*/\s+(?:@\S+ )?(\S+)([^;]*);", dump(kernel, "-sass")):
        registers = [int(number) for number in re.findall(r"\bR(\d+)", operands)]
        has_result = bool(re.match(r" (U?P\w, )*R\d+,", operands)) and "SETP" not in name
        keeps_half = name == "PRMT" and "0x76" in operands  # The result's other half need not matter.
        if not written.issuperset(registers[has_result : 2 if keeps_half else None]):
            return True
        width = 4 if re.search("128|LDSM", name) else 2 if re.search("64|WIDE|CS2R", name) else 1
        written.update(range(registers[0], registers[0] + width) if has_result else ())
    return False


def run_modules(dtype):
    """A block with its loss, packed and cached, and then steps of decoding."""
    from fla.models import DeltaNetForCausalLM, GLAForCausalLM, KDAConfig, KDAForCausalLM
    from fla.models.decoding import Stepper
    from fla.modules import FusedCrossEntropyLoss
    from fla.modules.kernels import truncate

    sizes = {"hidden_size": 1024, "num_heads": 8, "num_hidden_layers": 1, "use_l2warp": True}
    model, ids = KDAForCausalLM(KDAConfig(**sizes, impl="fused")).to(dtype), torch.ones(1, 20, dtype=torch.long)
    output = model(ids, labels=ids, cu_seqlens=torch.tensor([0, 20]), use_cache=True)
    output.loss.backward()
    with torch.no_grad():
        model(ids[:, :1], past_key_values=model(ids).past_key_values)
    attn = {"layers": [1], "num_heads": 4, "num_kv_heads": 2, "norm_qk": True, "use_gate": True}
    model = KDAForCausalLM(KDAConfig(**sizes | {"num_hidden_layers": 2}, attn=attn, impl="fused")).to(dtype).eval()
    for rows in (1, 4, 64):
        model.generate(ids[:, :1].expand(rows, 1), max_new_tokens=2, eos_token_id=None)
    for kind in (DeltaNetForCausalLM, GLAForCausalLM):
        model = kind(kind.config_class(**sizes)).to(dtype).eval()
        with mock.patch.object(Stepper, "impl", lambda _: "fused"):
            model.generate(ids[:, :1], max_new_tokens=2, eos_token_id=None)
    logits = torch.ones(20, 32000, dtype=dtype, requires_grad=True)
    FusedCrossEntropyLoss(label_smoothing=0.1, lse_square_scale=0.1, impl="fused")(logits, ids[0]).backward()
    truncate(torch.ones(1, 248320), 20, 0.9)


def problems(card, dtype, args, T=RELAY_TOKENS):
    with compiling_for(card) as compiled:
        if "modules" in args.rules:
            run_modules(dtype)
            if card.capability >= 89:
                from fla.check.fp8 import Fp8Layers

                Fp8Layers().trial(torch.device("cpu"), "fused").run()
        for rule in filter(RULES.__contains__, args.rules):
            x = draw(
                rule, K=args.K, V=args.V, dtype=dtype, raw=not args.activated, T=T, offsets=[0, T], state=not args.fused
            )
            options = {name: getattr(args, name) for name in ("chunk_size", "split_size", "disable_recompute")}
            results(op(rule, impl="fused", **options), x)
            op(rule, "fused_recurrent", impl="fused")(**x)
    for kernel in compiled.values():
        meta = kernel.metadata
        registers, spilled = map(int, read_binary(kernel, "-res-usage", r"REG:(\d+) STACK:(\d+)"))
        name = f"sm_{card.capability} {'gluon' if kernel.src.fn.is_gluon() else 'triton'} {meta.name}"
        print(
            f"{name:38}{meta.num_warps:>2} warps {registers:>4} regs {spilled:>5} B spilled {meta.shared:>7} B shared"
        )
        if meta.shared > card.shared_memory or (getattr(meta, "tmem_size", 0) or 0) > TENSOR_MEMORY_COLUMNS:
            yield f"{name} is too large"
        if args.fused and waits_after_each_product(kernel):
            yield f"{name} has too few registers, so ptxas has put its products in single file"
        if "cast" in meta.name and card.capability <= 90 and reads_unwritten_register(kernel):
            yield f"{name} reads a register that nothing has written"
        if dtype.itemsize == 2 and spilled > MAX_SPILLED:
            yield f"{name} spills more than {MAX_SPILLED} B"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cards", help=f"some of {','.join(map(str, SHARED_KIB))}")
    parser.add_argument("rules", nargs="+", choices=[*RULES, "modules"])
    parser.add_argument("--K", type=int, default=128)
    parser.add_argument("--V", type=int, default=128)
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32", "tf32"])
    parser.add_argument("--chunk-size", type=int, default=64)
    parser.add_argument("--split-size", type=int, default=64, help="0 leaves out the kernels that splitting adds")
    parser.add_argument("--narrow", action="store_true", help="the scans for few sequences: in relay, if not split")
    parser.add_argument("--activated", action="store_true", help="unit keys and float32 gates, and not raw ones")
    parser.add_argument("--disable-recompute", action="store_true")
    parser.add_argument("--fused", action="store_true", help="the fused kernels, on Hopper")
    args = parser.parse_args()
    fusing.backward_pays = fusing.forward_pays = lambda *_: args.fused
    torch.set_float32_matmul_precision("high" if args.dtype == "tf32" else "highest")
    dtype = torch.float32 if args.dtype == "tf32" else getattr(torch, args.dtype)
    named = [card_named(int(number), 10**6 if args.narrow else 1) for number in args.cards.split(",")]
    sys.exit("\n".join(problem for card in named for problem in problems(card, dtype, args)) or 0)


if __name__ == "__main__":
    main()
