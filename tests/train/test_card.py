"""What a colleague gets with final/: a card, a tokenizer that fits the model, and the keys that engines read."""

import dataclasses
import json
import re
import sys
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from tokenizers import Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.dynamic_module_utils import check_imports

from fla.data.tokenizer import SEPARATOR, byte_tokenizer
from fla.export import main as export
from fla.models.helpers import save_with_helpers
from tests.train.common import foreign_config, read_metrics, run, small_config, write_documents

pytestmark = [pytest.mark.usefixtures("on_cpu"), pytest.mark.filterwarnings("ignore:serve this model")]


def run_example(folder):
    (code,) = re.findall(r"```python\n(.*?)```", Path(folder, "README.md").read_text(), re.DOTALL)
    exec(code.replace("path/to/this/folder", folder), found := {})
    assert found["tokenizer"].decode(found["ids"][0]).startswith("The")
    return type(found["model"]).__name__


def test_the_card_has_the_data_the_losses_and_lines_that_load_it():
    other = write_documents(Path("a|<b>`.jsonl").absolute(), [f"word {n} " * 9 for n in range(99)])
    data = [{"path": str(Path("corpus.jsonl").absolute()), "weight": 3}, {"path": other, "weight": 1}]
    run(config := small_config({"gate_bias": False}, data=data, output="out"))
    card, last = ModelCard.load("out/final/README.md"), read_metrics("out")[-1]
    losses = json.loads(Path("out/metrics.jsonl").read_text().splitlines()[-1])
    assert card.data.pipeline_tag == "text-generation" and str(Path.cwd()) not in card.content
    assert re.search(rf"`corpus.jsonl` *\| *75% \| *\d+ \| *{losses['eval_loss/' + data[0]['path']]:.3f} ", card.text)
    assert re.search(rf"`` a\\\|<b>`.jsonl `` *\| *25% \| *\d+ \| *{losses['eval_loss/' + other]:.3f} ", card.text)
    assert re.search(rf"last step *\| *{last['loss']:.3f} \|\n\| Held-out loss *\| *{last['eval_loss']:.3f}", card.text)
    assert run_example("out/final") == "KDAForCausalLM"

    export(["out/final", "exported"])
    assert run_example("exported") == "KimiLinearForCausalLM"
    assert Path("exported/README.md").read_text().startswith(card.content.partition("## Use")[0])
    Path("out/final/README.md").unlink()
    assert run(config) == []
    parent = str(Path("out/final").absolute())
    run(dataclasses.replace(small_config(steps=1, output="second"), model={}, init_from=parent))
    assert "trained from `out/final` with" in Path("second/final/README.md").read_text()


@pytest.mark.parametrize("file", ["out/final/modeling_fla.py", "twice/variant.py"])
def test_a_colleague_without_the_package_is_told_its_name(file, monkeypatch):
    run(small_config(steps=1, output="out"))
    Path("variant.py").write_text("import os\nfrom fla.layers import (\n    GatedDeltaNet,\n)\nimport fla; x = 1\n")
    for source, folder in (("variant.py", Path("once")), ("once/variant.py", Path("twice"))):
        folder.mkdir()
        save_with_helpers(Path(source), folder)
    assert Path("once/variant.py").read_text() == Path("twice/variant.py").read_text()
    exec(Path(file).read_text(), {})
    for name in ("fla", "fla.layers", "fla.models"):
        monkeypatch.setitem(sys.modules, name, None)
    assert check_imports(file) == []  # This is what advised `pip install fla`.
    with pytest.raises(ImportError, match="needs the package fla-delta"):
        exec(Path(file).read_text(), {})


@pytest.mark.parametrize(
    ("config", "kept"), [(small_config(), 1500), (foreign_config("gpt2"), 32)], ids=["kda", "gpt2"]
)
def test_the_tokenizer_pads_and_truncates_only_where_the_model_ends(config, kept):
    backend = Tokenizer.from_str(byte_tokenizer().backend_tokenizer.to_str())
    backend.add_tokens(["times"])
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=SEPARATOR, model_max_length=1024).save_pretrained("t")
    run(config := dataclasses.replace(config, tokenizer="t", steps=1, output="out"))
    tokenizer = AutoTokenizer.from_pretrained("out/final")
    assert len(tokenizer("a" * 1500, truncation=True).input_ids) == kept
    batch = tokenizer(["a", "bc"], padding=True)
    assert batch.input_ids == [[256, 97], [98, 99]] and batch.attention_mask == [[0, 1], [1, 1]]
    assert run(config) == [] and run(dataclasses.replace(config, steps=2)) == [2]


def test_transformers_own_hybrids_keep_the_keys_and_names_that_engines_read():
    run(foreign_config("qwen3_5_text", steps=1, output="qwen"))
    assert json.loads(Path("qwen/final/config.json").read_text())["full_attention_interval"] == 2
    assert run_example("qwen/final") == "Qwen3_5ForCausalLM"
    run(foreign_config("kimi_linear", steps=1, output="kimi"))
    config = json.loads(Path("kimi/final/config.json").read_text())
    assert config["linear_attn_config"]["full_attn_layers"] == [2] and config["first_k_dense_replace"] == 1
    names = {"model.layers.0.mlp.up_proj.weight", "model.layers.1.block_sparse_moe.gate.weight"}
    assert names <= load_file("kimi/final/model.safetensors").keys()
    for parent in ("qwen", "kimi"):
        assert run(dataclasses.replace(small_config(steps=1), model={}, init_from=f"{parent}/final")) == [1]
    run(
        dataclasses.replace(
            small_config(steps=1, output="b"), model={"partial_rotary_factor": 0.5}, init_from="qwen/final"
        )
    )
    config = json.loads(Path("b/final/config.json").read_text())
    assert config["partial_rotary_factor"] == config["rope_parameters"]["partial_rotary_factor"] == 0.5
