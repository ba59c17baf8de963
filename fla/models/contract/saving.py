"""A trained model as the files that its next user needs."""

import contextlib
import copy
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from safetensors import safe_open
from torch import Tensor
from transformers import AutoConfig
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from fla.models.config import DeltaConfig
from fla.models.contract.engines import add_engine_keys, engine_name
from fla.models.contract.loading import saved_config
from fla.models.patching.families import is_stock

# A checkpoint keeps what was not trained under these names, so that its run no longer needs the parent.
UNTRAINED, WHOLE_CONFIG = "untrained", "whole_config.json"
_PROCESSORS = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")


class Untrained(NamedTuple):
    """What a parent has beside the causal LM that was loaded from it: a vision tower, say, or the `mtp` layers."""

    tensors: dict[str, Tensor]
    files: dict[str, bytes]  # The processors' settings and, if the model is the text part of a larger one, its config


def read_untrained(name: str | None, model: Any) -> Untrained:
    if name is None or not is_stock(class_of(model)):
        return Untrained({}, {})

    def find(file: str) -> Path | None:
        with contextlib.suppress(OSError):
            return Path(path) if (path := cached_file(str(Path(name).expanduser()), file)) else None
        return None

    files = {file: path.read_bytes() for file in (*_PROCESSORS, WHOLE_CONFIG) if (path := find(file))}
    shards = [find(f"{UNTRAINED}.safetensors") or find(SAFE_WEIGHTS_NAME)]
    if shards == [None] and (index := find(SAFE_WEIGHTS_INDEX_NAME)):
        shards = [find(file) for file in set(json.loads(index.read_bytes())["weight_map"].values())]
    # These are the keys that loading lets pass. Some patterns also match the model's own, as GPT-2's attn.bias does.
    patterns, own = model._keys_to_ignore_on_load_unexpected or (), model.state_dict().keys()
    tensors: dict[str, Tensor] = {}
    for shard in filter(None, shards):
        with safe_open(shard, "pt") as stored:
            passed = (key for key in stored.keys() if any(re.search(x, key) for x in patterns))  # noqa: SIM118
            tensors |= {key: stored.get_tensor(key).clone() for key in passed if not any(x.endswith(key) for x in own)}
    if tensors and (parent := saved_config(name)).model_type != model.config.model_type:
        files[WHOLE_CONFIG] = parent.to_json_string(use_diff=False).encode()
    return Untrained(tensors, files)


def class_of(model: Any) -> Any:
    """FSDP2 gives a model a subclass."""
    return next(kind for kind in type(model).__mro__ if not kind.__name__.startswith("FSDP"))


def config_to_save(model: Any) -> Any:
    config = copy.deepcopy(model.config)
    if isinstance(config, DeltaConfig):
        config.impl = None  # The impl belongs to the run: a model trained on the kernels must also load on a CPU.
    config.architectures, config.dtype = [class_of(model).__name__], model.dtype
    return config


def published(model: Any, config: Any, tensors: dict[str, Tensor], rest: Untrained) -> tuple[Any, dict[str, Tensor]]:
    """The config and the weights as other programs read them: with what was not trained, and each expert apart, say."""
    if not is_stock(class_of(model)):
        return config, tensors
    if WHOLE_CONFIG in rest.files:
        text, config = config, AutoConfig.for_model(**json.loads(rest.files[WHOLE_CONFIG]))
        config.text_config, config.dtype, config.tie_word_embeddings = text, text.dtype, text.tie_word_embeddings
        text.architectures, prefix = None, f"{model.base_model_prefix}."
        with torch.device("meta"):
            model = getattr(transformers, config.architectures[0])(copy.deepcopy(config))
        place = next(f"{name}." for name, module in model.named_modules() if module is model.get_decoder())
        tensors = {place + key.removeprefix(prefix) if key.startswith(prefix) else key: x for key, x in tensors.items()}
    tensors = {engine_name(config, key): x.contiguous() for key, x in revert_weight_conversion(model, tensors).items()}
    return add_engine_keys(config), rest.tensors | tensors


def save_config(folder: Path, model: Any, config: Any, pad_token_id: int) -> None:
    if model.is_remote_code():  # Its file is copied, as by `save_pretrained`. Only the object's class is looked at.
        custom_object_save(object.__new__(class_of(model)), folder, config)
    config.save_pretrained(folder)
    if model.can_generate():
        generation = copy.deepcopy(model.generation_config)
        generation.pad_token_id = pad_token_id
        # `save_pretrained` refuses settings that many published models have, such as a temperature without sampling.
        generation.to_json_file(folder / "generation_config.json")


def how_to_load(model: Any) -> str:
    """The last section of a model card."""
    kind = class_of(model)
    if is_stock(kind):
        needs, trust = "only transformers", ""
    elif isinstance(model.config, DeltaConfig):
        needs = (
            "the package fla-delta: run `pip install .` in a clone of it. The package named `fla` is another project"
        )
        trust = ", trust_remote_code=True"
    else:
        needs, trust = "transformers and the code that defines its class", ", trust_remote_code=True"
    if not is_stock(kind) and not kind.__module__.startswith("fla.") and not model.is_remote_code():
        needs += f". First import the file that registers `{kind.__name__}`"
    return f"""## Use

The model type is `{model.config.model_type}`. Loading it needs {needs}.

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

name = "path/to/this/folder"  # or its name on the hub
tokenizer = AutoTokenizer.from_pretrained(name{trust})
model = AutoModelForCausalLM.from_pretrained(name{trust})
ids = model.generate(**tokenizer("The", return_tensors="pt"), max_new_tokens=20)
print(tokenizer.decode(ids[0]))
```
"""
