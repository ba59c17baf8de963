"""Run lm-evaluation-harness on any causal language model. All arguments but --imports FILE go to the harness.

    python -m fla.evals.harness --model_args pretrained=runs/kda-1/final --tasks NAME --output_path results

--model defaults to `fla`, which is the harness's `hf` without a length limit for recurrent models. --device defaults to
a GPU if there is one. This needs the extra `harness`: in a clone of fla-delta, run `pip install ".[harness]"`.
"""

import sys
from importlib.util import find_spec
from unittest.mock import patch

import torch

from fla.cli.flags import exit_on_error
from fla.cli.imports import take_imports

__all__ = ["main"]


@exit_on_error()
def main(argv: list[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    wants_help = argv in ([], ["-h"], ["--help"])
    if wants_help:
        print(__doc__)
    if find_spec("lm_eval") is not None:
        _run(["run", "--help"] if wants_help else take_imports(argv))
    elif not wants_help:
        sys.exit('error: lm-evaluation-harness is not installed. In a clone of fla-delta, run pip install ".[harness]"')


def _run(argv: list[str]) -> None:
    from lm_eval._cli import HarnessCLI
    from lm_eval.config.evaluate_config import EvaluatorConfig
    from lm_eval.utils import setup_logging

    import fla.evals.harness_model  # noqa: F401

    setup_logging()
    cli = HarnessCLI()
    with patch.object(sys, "argv", ["lm-eval", *argv]):  # It takes its arguments from nowhere else.
        args = cli.parse_args()
    if args.command == "run":
        # A flag overrides the config file, so a default must not pose as one.
        in_file = EvaluatorConfig.load_yaml_config(args.config) if args.config else {}
        for name, default in {"model": "fla", "device": "cuda" if torch.cuda.is_available() else "cpu"}.items():
            if getattr(args, name) is None and name not in in_file:
                setattr(args, name, default)
    cli.execute(args)


if __name__ == "__main__":
    main()
