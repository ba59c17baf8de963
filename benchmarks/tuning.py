"""Keep the winners of the peer's autotuner in one file: {card and versions: {case: {kernel and key: config}}}."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock

CANDIDATE_MS = 20  # Triton's default of 100 would keep the GPU busy for many minutes


def write_json(path: Path, value: Any) -> None:
    """A run that is killed leaves the old file or the new one, never half of one."""
    unfinished = path.with_name(f"{path.name}.partial")
    unfinished.write_text(json.dumps(value, indent=1) + "\n")
    unfinished.replace(path)


class Winners:
    def __init__(self, path: Path, setup: str, store: bool = True) -> None:
        self.path, self.setup, self.store = path, setup, store
        self.case, self.tune = "", True
        self.tuners: set[Any] = set()

    def install(self) -> None:
        """Stand in for Triton's own cache of timings, which warm calls never reach. Call before any kernel exists."""
        import triton.testing

        triton.knobs.autotuning.cache = True
        triton.runtime.Autotuner.check_disk_cache = lambda *args: self.choose(*args)
        triton.testing.do_bench = partial(triton.testing.do_bench, warmup=CANDIDATE_MS // 4, rep=CANDIDATE_MS)

    def enter(self, case: str, tune: bool = True) -> None:
        """The peer's keys leave out batch and length, so one case would otherwise run with another's winners.

        Without `tune`, each kernel takes its first candidate.
        """
        self.case, self.tune = case, tune
        for tuner in self.tuners:
            tuner.cache.clear()

    def read(self) -> dict[str, Any]:
        return json.loads(self.path.read_text()) if self.path.exists() else {}

    def choose(self, tuner: Any, key: tuple, candidates: list[Any], tune: Callable[[], None]) -> bool:
        """Fill in `tuner.cache[key]`. Returns whether the file knew the winner."""
        self.tuners.add(tuner)
        if not self.tune:
            tuner.cache[key] = candidates[0]
            return True
        entry = " ".join(map(str, (f"{tuner.base_fn.__module__}.{tuner.base_fn.__name__}", *key)))
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{self.path}.lock"):  # Held while tuning, so that no other process tunes the same key.
            everything = self.read()
            known = everything.setdefault(self.setup, {}).setdefault(self.case, {})
            if entry in known:
                by_name = {str(config): config for config in candidates}
                if known[entry] not in by_name:
                    raise ValueError(f"{self.path} has a winner for {entry} that is no candidate; remove that line")
                tuner.cache[key] = by_name[known[entry]]
                return True
            tune()
            if self.store:
                known[entry] = str(tuner.cache[key])
                write_json(self.path, everything)
            return False
