"""Check every kernel on this machine. Paste the output into a bug report.

Exits with 1 if a result is wrong, a kernel fails, or flash-linear-attention's files are mixed in with ours. Without a
supported GPU it checks the ops in plain torch, which run there.
"""

import argparse
import sys
import time
import traceback

import torch

from fla.check.decoding import Decoding
from fla.check.fp8 import Fp8Layers
from fla.check.machine import describe
from fla.check.modules import Modules
from fla.check.ops import SHAPES
from fla.check.trial import Case, judge
from fla.runtime.card import why_unsupported

CASES: list[Case] = [*SHAPES, Modules(), Decoding(), Fp8Layers()]


def check(case: Case, device: torch.device, impl: str) -> str:
    """Prints the errors and the verdict. Returns "right", "wrong" or "not checked"."""
    start = time.monotonic()
    try:
        if reason := case.obstacle(device, impl):
            print(f"  not checked: {reason}")
            return "not checked"
        wrong = judge(case.trial(device, impl))
    except Exception as error:  # The other cases may still work.
        traceback.print_exc(file=sys.stdout)
        wrong = [f"it raised {type(error).__name__}"]
    print(f"  {'WRONG: ' + '; '.join(wrong) if wrong else 'right'} ({time.monotonic() - start:.0f} s)", flush=True)
    return "wrong" if wrong else "right"


def main(argv: list[str] | None = None) -> int:
    parser, every = argparse.ArgumentParser(prog="python -m fla.check", description=__doc__), range(1, len(CASES) + 1)
    parser.add_argument("cases", nargs="*", type=int, help=f"some of the cases 1 to {len(CASES)} (default: all)")
    numbers = parser.parse_args(argv).cases or every
    if unknown := [number for number in numbers if number not in every]:
        parser.error(f"the cases are numbered 1 to {len(CASES)}, got {unknown[0]}")
    device, verdicts = torch.device("cuda" if torch.cuda.is_available() else "cpu"), []
    # On a supported GPU, a broken Triton must fail the check, and not fall back.
    impl = "fused" if device.type == "cuda" and not why_unsupported(device) else "reference"
    for line in describe(device):
        print(line)
    print("Errors are relative, in the L2 norm, against the reference in float64.")
    for number in numbers:
        print(f"\n[{number}/{len(CASES)}] {CASES[number - 1]}", flush=True)
        verdicts.append(check(CASES[number - 1], device, impl))
    right, failed, skipped = map(verdicts.count, ("right", "wrong", "not checked"))
    summary = f"{failed} of {right + failed} cases FAILED." if failed else f"{right} of {right} cases are right."
    print(f"\n{summary}" + (f" {skipped} could not be checked here." if skipped else ""))
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
