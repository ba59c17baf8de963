"""Write one of fla's models as one of transformers' own types, which llama.cpp, vLLM and SGLang serve."""

import contextlib
import os
import shutil
from pathlib import Path

import torch
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from transformers.models.auto.tokenization_auto import get_tokenizer_config
from transformers.utils import cached_file

from fla.cli.atomic import atomic_files
from fla.cli.flags import Parser, exit_on_error
from fla.data.tokenizer import is_bytes, load_tokenizer, to_publish
from fla.models.contract.loading import load_model, saved_config
from fla.models.contract.saving import how_to_load
from fla.models.exporting import export, exported_config


@exit_on_error((ValueError, OSError, SafetensorError, StrictDataclassError))
def main(argv: list[str] | None = None) -> None:
    parser = Parser("python -m fla.export", __doc__)
    parser.add_argument("source", metavar="SOURCE", help="a model's folder, such as a run's final, or its hub name")
    parser.add_argument("target", metavar="TARGET", type=Path, help="a new or empty folder")
    args = parser.parse_args(argv)
    target = args.target.expanduser().resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise FileExistsError(f"{args.target} exists and is not an empty folder; choose another, or delete it")
    source = os.path.expanduser(args.source)
    exported_config(config := saved_config(source))  # It refuses before any weight is read.
    try:
        tokenizer = to_publish(load_tokenizer(source), None)
    except ValueError:
        if get_tokenizer_config(source):
            raise
        tokenizer = None
    model = load_model(source, config=config, dtype=torch.float32)
    exported = export(model)

    card = ""
    with contextlib.suppress(OSError):
        card = Path(str(cached_file(source, "README.md"))).read_text(encoding="utf-8-sig", errors="replace")
    kept = card.replace(how_to_load(model), "").rstrip()
    with atomic_files(target, last="config.json") as folder:
        # `save_pretrained` refuses settings that many published models have, such as a temperature without sampling.
        generation = exported.generation_config
        exported.generation_config = type(generation)()
        exported.save_pretrained(folder)
        generation.to_json_file(folder / "generation_config.json")
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
        (folder / "README.md").write_text(f"{kept}\n\n{how_to_load(exported)}".lstrip(), encoding="utf-8")
        for path in folder.glob("*.safetensors"):  # Some releases of safetensors let only the owner read.
            shutil.copymode(folder / "README.md", path)
    print(f"saved: {args.target}, a {exported.config.model_type} with the same logits")
    if tokenizer is None:
        print(f"{args.source} has no tokenizer; save the model's own to {args.target} before you serve it")
    elif is_bytes(tokenizer):
        print("llama.cpp does not know the byte tokenizer; for it, train with --tokenizer openai-community/gpt2, say")


if __name__ == "__main__":
    main()
