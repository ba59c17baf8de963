"""Check that a change to the host code keeps every bit, and adds no launch. Without a GPU it uses the interpreter.

git worktree add ../before main && python -m tests.same_bits ../before
"""

import contextlib
import itertools
import json
import os
import subprocess
import sys
from hashlib import sha256
from pathlib import Path

import torch

ON_GPU = torch.cuda.is_available()
CALLS = 3 if ON_GPU else 1  # The third is replayed.


def op_cases(impl):
    from tests.ops.cases import DELTA_RULES, RULES, draw, op, results

    size = {"K": 128, "V": 128, "T": 2500} if ON_GPU else {"K": 64, "V": 32, "T": 80}
    layouts = {"dense": {"B": 2}, "packed": {"offsets": [0, 70, 70, 77], "raw": True}}
    forms = {"chunk": {}, "fused_chunk": {"split_size": 64}, "fused_recurrent": {}}
    for rule, layout, form in itertools.product(RULES, layouts, forms):
        x = draw(rule, H=1, HV=2 if rule in DELTA_RULES else 1, **size, **layouts[layout])
        yield f"{rule} {layout} {form}", lambda x=x, f=op(rule, form, impl=impl, **forms[form]): results(f, x).values()  # noqa: B008


def train(model, ids, **inputs):
    with torch.autocast(ids.device.type, torch.bfloat16):
        loss = model.train()(input_ids=ids, labels=ids, **inputs).loss
    return loss, *torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])


def model_cases(impl):
    from peft import LoraConfig, get_peft_model

    from tests.models.common import tiny_model, tokens

    device, length = torch.device("cuda" if ON_GPU else "cpu"), 200 if ON_GPU else 20
    size = {"hidden_size": 256, "head_dim": 64} if ON_GPU else {"head_dim": 16}
    ids, mask = tokens(device, 2, length), torch.ones(2, length, dtype=torch.long, device=device)
    mask[0, :3], offsets = 0, torch.tensor([0, 7, length - 1], device=device)
    for name, depth in ("kda", 1), ("gdn-hybrid", 2):
        options = {"impl": impl, "num_hidden_layers": depth, "fuse_linear_cross_entropy": True, **size}
        model, checkpointed, adapted = (tiny_model(name, device, **options) for _ in range(3))
        checkpointed.gradient_checkpointing_enable()
        adapted = get_peft_model(adapted, LoraConfig(target_modules=["q_proj", "o_proj"], init_lora_weights=False))
        yield f"{name} packed", lambda m=model: train(m, ids[:1], cu_seqlens=offsets)
        yield f"{name} padded, with a cache", lambda m=model: train(m, ids, attention_mask=mask, use_cache=True)
        yield f"{name} checkpointed", lambda m=checkpointed: train(m, ids[:1])
        yield f"{name} with LoRA", lambda m=adapted: train(m, ids[:1])
        settings = {"max_new_tokens": 4, "min_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
        yield f"{name} generate", lambda m=model, s=settings: m.eval().generate(ids, attention_mask=mask, **s).logits


def measure(run):
    activities = [torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities) if ON_GPU else contextlib.nullcontext() as profile:
        data = b"".join(x.detach().cpu().double().numpy().tobytes() for x in run())
    launches = sum(event.device_type.name == "CUDA" for event in profile.events()) if ON_GPU else 0
    return sha256(data).hexdigest(), launches


def report():
    import fla

    assert Path(fla.__file__).parents[1] == Path(os.environ["PYTHONPATH"].split(":")[0]), "not a checkout of fla-delta"
    torch.manual_seed(0)
    found = {}
    for impl in ("fused", "reference"):
        for name, run in itertools.chain(op_cases(impl), model_cases(impl)):
            found |= {f"{impl} {name}, call {n + 1}": measure(run) for n in range(CALLS if impl == "fused" else 1)}
    print(json.dumps(found))


def main(other):
    def start(root):
        env = os.environ | {"PYTHONPATH": f"{root}:{os.environ.get('PYTHONPATH', '')}", "OMP_NUM_THREADS": "1"}
        env |= {} if ON_GPU else {"TRITON_INTERPRET": "1"}
        return subprocess.Popen([sys.executable, "-P", __file__], env=env, stdout=subprocess.PIPE, text=True)

    processes = [start(root) for root in (Path(other).resolve(), Path(__file__).resolve().parents[1])]
    before, now = (json.loads(process.communicate()[0].splitlines()[-1]) for process in processes)
    faults = [f"{name}: other bits" for name in before if now[name][0] != before[name][0]]
    faults += [f"{name}: {now[name][1]} launches for {n}" for name, (_, n) in before.items() if now[name][1] > n]
    print(f"{len(before)} calls compared")
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main(sys.argv[1]) if sys.argv[1:] else report()
