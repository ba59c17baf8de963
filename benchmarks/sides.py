"""Who is timed. Ours and the peer both import as `fla`, so each side has processes of its own."""

import importlib.util
import subprocess
import sys
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
DOWNLOADS = ROOT / ".peer"
CUDNN_FOLDER = "nvidia-wheels"  # Within the one that the peer is unpacked into


class Side(NamedTuple):
    label: str
    cases: tuple[str, ...]  # Patterns for `select`
    env: dict[str, str] | None = None
    options: dict[str, Any] | None = None
    precompiled: bool = True
    variant_of: str = ""  # The side that this one repeats without Hopper's products


OPS = ("kda", "kdastrong", "kdabound", "gdn", "gla", "delta", "channelgla", "gdn2", "decode")
SHARED = (*OPS, "*layer:train", "model", "patched", "generate:kda", "sweep:kda", "sweep:gdn")
QWEN = ("finetune", "generate:qwen")
NO_WGMMA_CASES = ("kda:train", "kdabound:train", "gdn:train", "gdn:grouped", "gdn:wide")
PEER_ENV, NO_WGMMA = {"TRITON_STORE_BINARY_ONLY": "1"}, {"DISABLE_MMA_V3": "1"}
SIDES = {
    "peer": Side("Peer", SHARED, env=PEER_ENV),
    "stack": Side("Stack", QWEN, env=PEER_ENV | {"USE_HUB_KERNELS": "NO"}, options={"stack": True}),
    "ours": Side("Ours", (*SHARED, *QWEN, "cudnn", "pretrain:kda", "pretrain:gdn", "pretrain:hybrid")),
    "no-gluon": Side("Without Gluon", OPS, env={"FLA_GLUON": "0"}),
    "fastmath": Side("`fastmath=True`", ("kda:train",), options={"fastmath": True}),
    "no-recompute": Side("`disable_recompute=True`", ("kda:train", "gdn:train"), options={"disable_recompute": True}),
    "cudnn": Side("cuDNN", ("cudnn",), options={"theirs": True}, precompiled=False),
    "sdpa": Side("PyTorch", ("pretrain:llama", "sweep:sdpa"), precompiled=False),
    "peer-no-wgmma": Side("Peer", NO_WGMMA_CASES, env=PEER_ENV | NO_WGMMA, variant_of="peer"),
    "ours-no-wgmma": Side("Ours", NO_WGMMA_CASES, env=NO_WGMMA | {"FLA_GLUON": "portable"}, variant_of="ours"),
}
PEERS = ["peer", "stack", "peer-no-wgmma"]  # Those whose `fla` is the peer
STACK = ["liger_kernel==0.8.7", "trl==1.21.0"]


def unpack(flag: str, source: str, target: Path, released: list[str], needed: list[str]) -> str:
    """Unpack a version of the `released` packages and what they need, or a folder of wheels. Returns the version."""
    folder = Path(source)
    if not folder.is_dir():
        if not source[:1].isdigit():
            raise ValueError(f"{flag} must be a version or a folder of wheels, got {source!r}")
        folder = DOWNLOADS / source
        wanted = {name: f"{name}=={source}" for name in released} | {pin.partition("==")[0]: pin for pin in needed}
        if missing := [wanted[name] for name in wanted if not any(folder.glob(f"{name}-*.whl"))]:
            download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
            if subprocess.run([*download, "--dest", folder, *missing]).returncode:
                raise ValueError(f"pip could not fetch {' '.join(missing)}; {flag} also takes a folder of wheels")
    own = list(folder.glob(f"{released[0]}-*.whl"))
    if len(own) != 1:
        raise ValueError(f"{folder} must hold one wheel of {released[0].replace('_', '-')}, and holds {len(own)}")
    for wheel in folder.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(target)
    return own[0].name.split("-")[1]


def unpack_peer(source: str, target: Path, stack: bool = False) -> str:
    needed = ([] if importlib.util.find_spec("einops") else ["einops"]) + (STACK if stack else [])
    return unpack("--peer", source, target, ["fla_core", "flash_linear_attention"], needed)


def unpack_cudnn(source: str, target: Path) -> str:
    """Its Hopper kernels need none of the other packages that it asks for."""
    return unpack("--cudnn", source, target / CUDNN_FOLDER, ["nvidia_cudnn_frontend"], ["apache_tvm_ffi"])


def import_ops(root: Path, version: str = "") -> None:
    """Make `fla` the package under `root`, without running its `__init__`, which takes long to import transformers."""
    sys.path.append(str(root))  # For the packages that were unpacked with the peer
    spec = importlib.util.spec_from_file_location("fla", root / "fla/__init__.py")
    assert spec
    sys.modules["fla"] = importlib.util.module_from_spec(spec)
    vars(sys.modules["fla"])["__version__"] = version  # The peer's ops import it.
    importlib.import_module("fla.ops")


def lift_guard() -> bool:
    """Whether the peer would have refused its gated backward, which Triton 3.6 can miscompile on Hopper."""
    module: Any = importlib.import_module("fla.ops.common.chunk_o")
    guarded = not getattr(module, "TRITON_ABOVE_3_7_1", True) and module.IS_NVIDIA_HOPPER
    if guarded:
        module.TRITON_ABOVE_3_7_1 = True
    return guarded
