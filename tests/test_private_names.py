"""Every private name of a library that the source uses. One that is only overridden or set would vanish in silence."""

import ast
import inspect
import pkgutil
import re
from operator import attrgetter
from pathlib import Path

import pytest
import torch
from packaging.version import Version

import fla

ROOT = Path(__file__).parents[1]

# With those that have no underscore but are in no manual. ops/assumptions.py checks how Triton's behave.
TRITON = {
    "triton:JITFunction": "_do_compile cache_key",
    "triton.backends.nvidia.compiler": "get_ptxas_version.cache_clear",
    "triton.runtime.jit": "KernelInterface.__getitem__",
    "triton.runtime:Autotuner": "_bench check_disk_cache",
    "triton.runtime.interpreter": "_patch_lang _patch_lang_tensor GridExecutor TensorHandle",
    "triton.runtime.interpreter:interpreter_builder": """binary_op cast_impl create_dot create_fp_to_fp
        options.sanitize_overflow""",
}
OTHERS = {
    "sys": "_getframe",
    "torch": """Tensor._version Tensor._post_accumulate_grad_hooks _assert_async _foreach_add_ _foreach_copy_
        _foreach_mul _foreach_zero_ ops.aten.add.Tensor._schema""",
    "torch._C": """_are_functorch_transforms_active _autograd._top_saved_tensors_default_hooks _len_torch_dispatch_stack
        _autograd._get_current_graph_task_keep_graph _current_graph_task_id _get_fp32_precision_getter""",
    "torch._C._dynamo.guards": "_empty_strided_cpu _empty_strided_cuda",
    "torch._dynamo": "mark_static_address maybe_mark_dynamic",
    "torch.autograd": "forward_ad._current_level function.BackwardCFunction.maybe_clear_saved_tensors",
    "torch.cuda": "_DeviceGuard",
    "torch.nn.modules.module": """Module._apply Module._load_from_state_dict
        _global_backward_hooks _global_backward_pre_hooks
        _global_forward_hooks _global_forward_pre_hooks""",
    "torch.testing._internal.distributed.fake_pg": "FakeStore",
    "torch.utils.checkpoint": "_checkpoint_hook _recomputation_hook",
    "torch.utils._python_dispatch": "TorchDispatchMode",
    "transformers:GenerationMixin": """_assisted_decoding _prefill _prepare_cache_for_generation
        _prepare_generation_config _sample _prepare_position_ids_for_generation""",
    "transformers:PreTrainedConfig": "_attn_implementation _auto_class",
    "transformers:PreTrainedModel": """_can_compile_fullgraph _init_weights _input_embed_layer _no_split_modules
        _keep_in_fp32_modules_strict _keys_to_ignore_on_load_unexpected _skip_keys_device_placement _supports_sdpa
        _tied_weights_keys""",
    "lm_eval._cli": "HarnessCLI",
    "lm_eval.models.huggingface:HFLM": "_create_model _detect_batch_size _get_config",
    "transformers.cli.serving.utils:BaseHandler": "_unused_fields",
}
WITH_CUDA = {
    "torch._C": """_construct_CUDA_Tensor_From_Storage_And_Metadata _construct_storage_from_data_pointer
        _cuda_endAllocateToPool _cuda_getCurrentRawStream"""
}
# Those that a module sets on its objects, or has in some releases only
IN_THE_SOURCE_OF = {
    "torch.nn.modules.module": """_backward_hooks _backward_pre_hooks _forward_hooks _forward_pre_hooks _modules
        _parameters _compiled_call_impl""",
    "bz2": "_buffer",
    "_compression": "_trailing_error",
    "accelerate.hooks": "_hf_hook _old_forward",
    "transformers.modeling_utils": "_gradient_checkpointing_func _loss_function",
    "transformers.core_model_loading": "_weight_conversions",
    "transformers.generation.utils": "_get_static_cache_init_shape _is_user_defined _mask_length _pad_token_tensor",
    "transformers.integrations.moe": "_apply_gate",
    "accelerate.accelerator": "_original_forward",
}


def each(table):
    return pytest.mark.parametrize(("owner", "name"), [(x, name) for x in table for name in table[x].split()])


def find(owner):
    pytest.importorskip(re.split("[.:]", owner)[0])
    return pkgutil.resolve_name(owner)


@each(TRITON)
def test_triton_has_it(owner, name):
    assert attrgetter(name)(find(owner)) is not None


@each(OTHERS)
def test_the_library_has_it(owner, name):
    path, _, last = name.rpartition(".")
    assert hasattr(attrgetter(path)(find(owner)) if path else find(owner), last)


@each(WITH_CUDA)
def test_torch_with_cuda_has_it(owner, name):
    """A build without CUDA lacks them, but its type stubs name them."""
    stubs = Path(torch.__file__).with_name("_C") / "__init__.pyi"
    assert hasattr(find(owner), name) if torch.backends.cuda.is_built() else f"def {name}(" in stubs.read_text()


@each(IN_THE_SOURCE_OF)
def test_the_library_uses_it(owner, name):
    if name == "_mask_length" and Version(find("transformers").__version__) < Version("5.27"):
        pytest.skip("5.17 lacks it, and we read it only where it is set")
    assert re.search(rf"\.{name}\b", inspect.getsource(find(owner)))


def private(names):
    return {name for name in names if re.fullmatch("_[a-zA-Z].*", name)}


def test_none_is_left_out():
    used, ours = set(), {"_asdict", "_fields", "_make", "_replace"}
    for path in [*ROOT.glob("fla/**/*.py"), *ROOT.glob("benchmarks/*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute):
                on_self = isinstance(node.ctx, ast.Store) and getattr(node.value, "id", None) == "self"
                (ours if on_self else used).add(node.attr)
            elif isinstance(node, ast.ImportFrom) and not node.module.startswith("fla."):
                used.update(node.module.split("."), (alias.name for alias in node.names))
            elif isinstance(node, ast.FunctionDef | ast.AnnAssign):
                ours.add(getattr(node, "name", None) or getattr(node.target, "id", ""))
    used -= ours | {"_no_weight_decay", "_trained_apart", "_was_saved"}  # Our marks on others' objects
    for kind in (fla.KDAForCausalLM, fla.KDAModel, fla.KDAConfig, fla.KimiDeltaAttention):
        names = {True: set(), False: set()}
        for base in kind.__mro__:
            names[base.__module__.startswith("fla.")].update(vars(base))
        used |= names[True] & names[False] - {"_abc_impl"}  # Overridden
    listed = re.findall(r"\w+", str([TRITON, OTHERS, WITH_CUDA, IN_THE_SOURCE_OF]))
    assert private(used) - set(listed) == set()
