"""Multi-query associative recall: train small models from scratch to look values up by their keys.

A hybrid has softmax attention in every second block, and the model softmax in every block.
The control is the Gated DeltaNet model with its state wiped at every token, which leaves only its convolutions.
"""

import json
import math
import time
from collections import deque
from dataclasses import asdict, dataclass, field, fields
from statistics import fmean
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig

from fla.cli.atomic import writing
from fla.cli.flags import Parser, exit_on_error
from fla.layers.delta import DeltaLayer
from fla.utils import check_choice, check_positive, check_sizes

__all__ = ["main"]


# Each one's model type and, if the last of each so many blocks has softmax attention, that number
MODELS = {
    "kda": ("kda", None),
    "gdn": ("gated_deltanet", None),
    "kda-hybrid": ("kda", 2),
    "gdn-hybrid": ("gated_deltanet", 2),
    "softmax": ("gated_deltanet", 1),
    "control": ("gated_deltanet", None),
}
DEFAULT_MODELS = ("kda", "gdn", "control")
BLANK = 0
WARMUP_STEPS = 20
RECENT_STEPS = 5  # A stage ends when the mean accuracy of this many steps passes its bar.
STAGE_BAR, FINAL_BAR = 0.8, 0.99


def option(default: float, meaning: str) -> Any:
    return field(default=default, metadata={"help": meaning})


class Examples(NamedTuple):
    ids: Tensor  # [N, length]
    queries: Tensor  # [N, pairs], positions in ids
    answers: Tensor  # [N, pairs]


@dataclass(frozen=True)
class Task:
    """Key, value, key, value, ..., then each key once more, at a random place among blanks."""

    words: int = option(8192, "size of the vocabulary")
    length: int = option(512, "tokens in an example")
    pairs: int = option(64, "key-value pairs in an example")

    def __post_init__(self) -> None:
        check_sizes(**asdict(self))
        if self.length < 3 * self.pairs:
            raise ValueError(f"{self.pairs} pairs and their queries need a length of {3 * self.pairs} or more")
        if self.words <= 2 * self.pairs:
            raise ValueError(f"{self.pairs} pairs and the blank need {2 * self.pairs + 1} words or more")

    def draw(self, count: int, generator: torch.Generator) -> Examples:
        def distinct(choices: int) -> Tensor:
            return torch.rand(count, choices, generator=generator).topk(self.pairs).indices

        # Keys are odd and values even, so that a word has the same role in every stage.
        keys = 1 + 2 * distinct(self.words // 2)
        values = 2 + 2 * torch.randint((self.words - 1) // 2, keys.shape, generator=generator)
        queries = 2 * self.pairs + distinct(self.length - 2 * self.pairs)
        listing = torch.stack([keys, values], dim=2).flatten(1)
        ids = F.pad(listing, (0, self.length - 2 * self.pairs), value=BLANK).scatter(1, queries, keys)
        return Examples(ids, queries, values)

    def stages(self) -> list["Task"]:
        """Tasks that double in size up to this one. Begun at full size, the loss sits long at chance."""

        def half(size: int, least: int) -> int:
            return min(size, max(size // 2, least))

        pairs = half(self.pairs, 2)
        easier = Task(half(self.words, max(256, 2 * pairs + 1)), half(self.length, 16), pairs)
        return [self] if easier == self else [*easier.stages(), self]


@dataclass(frozen=True)
class Recipe:
    layers: int = option(2, "blocks in a model")
    width: int = option(128, "hidden size, and that of the MLP")
    heads: int = option(2, "heads in a layer")
    head_size: int = option(64, "size of a head's keys and values")
    steps: int = option(2000, f"the most steps; training stops at an accuracy of {FINAL_BAR}")
    batch_size: int = option(8, "examples a step; shorter stages take as many tokens")
    learning_rate: float = option(3e-3, "Adam's rate after the warm-up")
    test_examples: int = option(256, "unseen examples to score")
    seed: int = option(0, "of the weights and the examples")

    def __post_init__(self) -> None:
        sizes = asdict(self)
        check_positive(learning_rate=sizes.pop("learning_rate"))
        if not 0 <= sizes.pop("seed") < 2**32:
            raise ValueError(f"seed must be from 0 to 2**32 - 1, got {self.seed}")
        check_sizes(**sizes)


def build_config(name: str, task: Task, recipe: Recipe) -> PreTrainedConfig:
    check_choice("model", name, MODELS)
    (model_type, every), attn = MODELS[name], None
    if every is not None:
        if recipe.layers < every:
            raise ValueError(f"{name} needs --layers {every} or more, to have a block of each kind")
        if recipe.heads * recipe.head_size != recipe.width or recipe.head_size % 2:
            raise ValueError(
                f"the softmax heads of {name} split the width, in even sizes: "
                f"--heads {recipe.heads} of --head-size {recipe.head_size} do not fit --width {recipe.width}"
            )
        attn = {"layers": list(range(every - 1, recipe.layers, every)), "num_heads": recipe.heads}
    return AutoConfig.for_model(
        model_type,
        vocab_size=task.words,
        num_hidden_layers=recipe.layers,
        hidden_size=recipe.width,
        intermediate_size=recipe.width,
        num_heads=recipe.heads,
        head_dim=recipe.head_size,
        expand_v=1.0,
        attn=attn,
        tie_word_embeddings=True,  # Copying a word is then one skill, and not one for each word.
        use_cache=False,
    )


def build_model(name: str, task: Task, recipe: Recipe) -> Any:
    torch.manual_seed(recipe.seed)
    model = AutoModelForCausalLM.from_config(build_config(name, task, recipe))
    layers: list[Any] = [module for module in model.modules() if isinstance(module, DeltaLayer)]
    for layer in layers:
        # The usual rates, up to 16, make most heads forget a pair long before its query.
        torch.nn.init.constant_(layer.A_log, math.log(0.01))
        if name == "control":
            # A log decay of -100, frozen so that training cannot undo it.
            layer.A_log.requires_grad_(False).zero_()
            layer.a_proj.weight.requires_grad_(False).zero_()
            layer.dt_bias.requires_grad_(False).fill_(100)
    return model


def score(model: Any, examples: Examples, words: int) -> tuple[Tensor, Tensor]:
    """The loss and the accuracy at the queries, choosing among the first `words` words."""
    ids, queries, answers = (part.to(model.device) for part in examples)
    with torch.autocast(ids.device.type, torch.bfloat16, enabled=ids.is_cuda):
        hidden = model.model(ids).last_hidden_state.take_along_dim(queries[..., None], dim=1)
        logits = F.linear(hidden, model.lm_head.weight[:words]).float()
    return F.cross_entropy(logits.flatten(0, 1), answers.flatten()), (logits.argmax(-1) == answers).float().mean()


def train(model: Any, task: Task, recipe: Recipe, generator: torch.Generator, name: str) -> int:
    """Returns the number of steps taken."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(parameters, betas=(0.9, 0.95), fused=True)
    stages = task.stages()
    recent: deque[float] = deque(maxlen=RECENT_STEPS)
    with tqdm(range(1, recipe.steps + 1), desc=name, leave=False, disable=None) as progress:
        for step in progress:
            if step > recipe.steps // 2 and len(stages) > 1:  # Even a model that is stuck gets to try the full task.
                stages = [task]
                recent.clear()
            stage = stages[0]
            examples = stage.draw(recipe.batch_size * task.length // stage.length, generator)
            loss, accuracy = score(model, examples, stage.words)
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.param_groups[0]["lr"] = recipe.learning_rate * min(1, step / WARMUP_STEPS)
            optimizer.step()
            if not loss.isfinite():
                raise ValueError(f"the loss of {name} is {loss.item()} at step {step}: lower the learning rate")
            recent.append(accuracy.item())
            progress.set_postfix(pairs=stage.pairs, accuracy=fmean(recent), refresh=False)
            if len(recent) == RECENT_STEPS and fmean(recent) >= (FINAL_BAR if stage == task else STAGE_BAR):
                if stage == task:
                    break
                stages.pop(0)
                recent.clear()
    return step


def evaluate(name: str, task: Task, recipe: Recipe, device: torch.device) -> dict[str, float]:
    """Train one model, and score it on the full task."""
    start = time.perf_counter()
    # Weights and examples are drawn on the CPU, so that a seed means the same on every device.
    model, generator = build_model(name, task, recipe).to(device), torch.Generator().manual_seed(recipe.seed)
    test = task.draw(recipe.test_examples, generator)
    steps = train(model.train(), task, recipe, generator, name)
    with torch.no_grad():
        batches = map(Examples, *(part.split(recipe.batch_size) for part in test))
        right = sum(score(model.eval(), batch, task.words)[1].item() * len(batch.ids) for batch in batches)
    return {"accuracy": right / recipe.test_examples, "steps": steps, "seconds": time.perf_counter() - start}


@exit_on_error()
def main(argv: list[str] | None = None) -> None:
    parser = Parser("python -m fla.evals.recall", __doc__)
    parser.add_argument(
        "--models", nargs="+", choices=MODELS, action="extend", help=f"(default: {' '.join(DEFAULT_MODELS)})"
    )
    for key in (*fields(Task), *fields(Recipe)):
        flag, meaning = "--" + key.name.replace("_", "-"), f"{key.metadata['help']} (default: {key.default})"
        parser.add_argument(flag, type=type(key.default), default=key.default, metavar="N", help=meaning)
    parser.add_output(None, "also write the result here, as JSON")
    args = parser.parse_args(argv)

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    task = Task(**{key.name: getattr(args, key.name) for key in fields(Task)})
    recipe = Recipe(**{key.name: getattr(args, key.name) for key in fields(Recipe)})
    names = dict.fromkeys(args.models or DEFAULT_MODELS)
    for name in names:  # Before the first one trains.
        build_config(name, task, recipe)
    if args.output:
        if args.output.is_dir():
            raise IsADirectoryError(f"--output names a file, but {args.output} is a folder")
        args.output.parent.mkdir(parents=True, exist_ok=True)
    hardware = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    print(f"{task.pairs} pairs in {task.length} tokens, {task.words} words, on {hardware}")
    print(f"{'model':<10}{'accuracy':>10}{'steps':>8}{'seconds':>9}", flush=True)
    results = {}
    for name in names:
        row = results[name] = evaluate(name, task, recipe, device)
        print(f"{name:<10}{row['accuracy']:>10.2%}{row['steps']:>8}{row['seconds']:>9.1f}", flush=True)
    if args.output:
        report = {"task": asdict(task), "recipe": asdict(recipe), "device": hardware, "results": results}
        with writing(args.output):
            args.output.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
