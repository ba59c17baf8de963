"""What a run takes over from the one that wrote its `init_from` or `fork_from`: what it saw, and how far it came."""

import contextlib
import logging
import re
from fractions import Fraction
from pathlib import Path

from fla.data.held_out import ByPosition, Lineage
from fla.data.mix import taken_by
from fla.data.order import Place
from fla.reporting.history import read_history
from fla.train import checkpoints
from fla.train.checkpoints import Progress, Start
from fla.train.config import TrainConfig, load_config, settings_file
from fla.train.folder import recorded_config

logger = logging.getLogger(__name__)

DISOWN = "delete its training.json"


def start_after(name: str | None, is_fork: bool) -> Start:
    """A fork goes on with its parent's counts. A second phase counts from 0, and notes what came before."""
    if not name or not (progress := checkpoints.progress_or_none(folder := Path(name).expanduser().resolve())):
        return Start()
    if not progress.tokens:
        progress = _with_counts(progress, folder)
    start, tokens, seconds = progress.start, progress.tokens, progress.seconds
    if is_fork:
        return start._replace(step=progress.step, tokens=tokens, seconds=seconds, place=progress.place)
    return Start(0, 0, 0.0, start.earlier_tokens + tokens, start.earlier_seconds + seconds, progress.place)


def _with_counts(progress: Progress, folder: Path) -> Progress:
    """Before format 4, they follow from the run's config and its log."""
    trained = [source for source in progress.sources if source["share"]]
    digests = [source["digest"] for source in trained]
    if not (config := _config_of(folder)):  # The order is unknown, so no seed's is to be repeated.
        return progress._replace(place=Place().after(dict.fromkeys(digests, 0), 2**20, -1))
    turns = progress.step * config.batch_size
    taken = taken_by(turns, [Fraction(source["share"]).limit_denominator(10**7) for source in trained])
    place = Place().after(dict(zip(digests, taken, strict=True)), config.seq_len, config.seed)
    with contextlib.suppress(OSError, ValueError):
        log = read_history(folder.parents[folder.name != "final"] / "metrics.jsonl")
        progress = progress._replace(seconds=max(step.seconds for step in log if step.number <= progress.step))
    return progress._replace(tokens=turns * config.seq_len, place=place)


def _config_of(folder: Path) -> TrainConfig | None:
    return recorded_config(folder) or recorded_config(folder.parent) or recorded_config(folder.parent.parent)


def check_fork(config: TrainConfig) -> tuple[Progress, TrainConfig]:
    """The record and the config of `fork_from`, if this run can go on from there."""
    folder = Path(name := str(config.fork_from)).expanduser()
    if not checkpoints.has_optimizer(folder):
        run = folder.parent if folder.name == "final" or folder.parent.name == "checkpoints" else folder
        found = [path for path in sorted(run.glob("**/step-*[0-9]")) if checkpoints.has_optimizer(path)]
        cause = "has no optimizer state" if folder.exists() else "does not exist"
        hint = f"such as {found[-1]}" if found else "or use init_from for the weights alone"
        raise ValueError(f"fork_from: {name} {cause}; name a checkpoint, {hint}")
    if damage := checkpoints.damage_of(folder):
        raise ValueError(f"fork_from: {damage}")
    if not (file := settings_file(name)):
        raise ValueError(f"fork_from: {name} was saved before version 0.9; copy its run's config.yaml into it")
    progress, before = checkpoints.read_progress(folder), load_config(file)
    if config.steps <= progress.step:
        raise ValueError(f"steps ({config.steps}) counts from the parent's start, so it must exceed {progress.step}")
    if config.optimizer != before.optimizer:
        raise ValueError(f"optimizer is {config.optimizer}, and {name} has the state of {before.optimizer}")
    if config.init_from not in (None, before.init_from):
        raise ValueError("init_from and fork_from both say where to start; leave one out")
    left = config.steps - progress.step
    if config.schedule == "wsd" and config.wsd_decay_steps > left:
        logger.warning(
            "the decay begins before the fork, so the rate drops at once; decay_steps=%d starts it now", left
        )
    return progress, before


def lineage_of(name: str | None, later: tuple[Path, ...] = ()) -> Lineage:
    """Nothing is known of a model that no run of ours wrote, so it counts as trained on nothing."""
    if not name or not ((folder := Path(name).expanduser().resolve()) / "training.json").is_file():
        is_lost = later and re.search(r"(final|step-\d+)/?$", name or "")
        return Lineage.by_position({}) if is_lost else Lineage()
    try:
        progress = checkpoints.read_progress(folder)
    except ValueError as error:
        raise ValueError(f"{error}. To start from it with no check of the held-out text, {DISOWN}") from None
    if progress.data_rules > 2:
        return Lineage.from_record(progress.sources[0]["lineage"])

    config = _config_of(folder)
    trained = [source for source in progress.sources if source["share"]]
    if progress.data_rules == 2:
        own = {source["digest"]: ByPosition(2, source["held_out_tokens"], 0) for source in trained}
    else:
        own = {x["digest"]: ByPosition(1, config.eval_tokens, config.seq_len) for x in trained} if config else {}
    # That run may itself have been a second phase. Then only what both held out is unseen.
    parent = (config.init_from or config.fork_from) if config else None
    earlier = lineage_of(parent, (*later, folder)) if folder not in later else Lineage()
    if not earlier.has_keys:
        pairs = ((digest, own[digest], earlier.positions[digest]) for digest in own.keys() & earlier.positions.keys())
        own = {digest: min(a, b) for digest, a, b in pairs if a == b or a.rules == b.rules == 2}
    return Lineage.by_position(own)
