"""Run a command with `fla.patch_on_load()` in each Python process that it starts, and with our model types registered.

For example: python -m fla.run trl sft --config sft.yaml
"""

import argparse
import os
import sys
import sysconfig
from pathlib import Path

from fla import requirements

STARTUP = Path(__file__).with_name("startup")


def environment() -> dict[str, str]:
    """This environment's commands come first, even if it was not activated."""
    first = {"PYTHONPATH": str(STARTUP), "PATH": sysconfig.get_path("scripts")}
    return os.environ | {name: os.pathsep.join(filter(None, [x, os.environ.get(name)])) for name, x in first.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m fla.run", description=__doc__)
    parser.add_argument("command", help="such as trl, accelerate, torchrun or python")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the command's own")
    command = parser.parse_args(sys.argv[1:2]).command  # argparse would drop a `--` from the rest.
    try:
        requirements.require("fla.run", "transformers")
        os.execvpe(command, sys.argv[1:], environment())
    except ImportError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        hint = f". For a script, use: python -m fla.run python {command}" if command.endswith(".py") else ""
        sys.exit(f"error: cannot run {command}: {error.strerror}{hint}")


if __name__ == "__main__":
    main()
