"""What a process learns from, and sets in, its environment before torch is imported."""

import ctypes
import os
import signal
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from megatron_grpo.config.model import ParallelConfig
from megatron_grpo.errors import InputError
from megatron_grpo.runtime.network import first_node, replace_net_plugin, set_addresses

_PR_SET_PDEATHSIG = 1
# By default these are in the home folder, which nodes share and a container may not be able to write to.
_CACHES = {
    "VLLM_CACHE_ROOT": "vllm",  # DeepGEMM's is inside it.
    "TRITON_CACHE_DIR": "triton",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "FLASHINFER_WORKSPACE_BASE": "flashinfer",
    "CUDA_CACHE_PATH": "cuda",
}


@dataclass(frozen=True)
class Placement:
    """A rank's place in its job and on its node, and where the job's ranks meet."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    rendezvous: str = "env://"
    """The `init_method` of torch.distributed."""
    attempt: str = ""
    """Sets this meeting apart from earlier ones at the same address: torchrun's store outlives jobs and restarts."""


def external_placement() -> Placement | None:
    """This process's place under torchrun or srun, or None if it was started alone."""
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env and not _ranks_are_slurms():
        placement = _torchrun_placement()
    elif int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        placement = _slurm_placement()
        _set_slurm_rendezvous(one_node=placement.local_size == placement.size)
    else:
        return None

    if not env.get("MASTER_ADDR") or not env.get("MASTER_PORT"):
        raise InputError("set MASTER_ADDR and MASTER_PORT to the first node's address and a free port on it")
    return placement


def _torchrun_placement() -> Placement:
    env = os.environ
    return Placement(
        rank=int(env["RANK"]),
        size=int(env["WORLD_SIZE"]),
        local_rank=int(env.get("LOCAL_RANK", env["RANK"])),
        local_size=int(env.get("LOCAL_WORLD_SIZE", 1)),
    )


def _slurm_placement() -> Placement:
    env = os.environ
    size = int(env["SLURM_STEP_NUM_TASKS"])
    nodes = int(env.get("SLURM_STEP_NUM_NODES", size))
    return Placement(
        rank=int(env["SLURM_PROCID"]), size=size, local_rank=int(env["SLURM_LOCALID"]), local_size=size // nodes
    )


def _set_slurm_rendezvous(one_node: bool) -> None:
    """srun names no address or port at which to meet, so each task derives the same ones from the job step."""
    env = os.environ
    if "SLURM_STEP_NODELIST" not in env:
        return
    address = "127.0.0.1" if one_node else first_node(env["SLURM_STEP_NODELIST"])
    env.setdefault("MASTER_ADDR", address)
    # Below the range from which Linux gives out ports, and apart for jobs and steps that share a node.
    port = 20000 + (10 * int(env["SLURM_JOB_ID"]) + int(env["SLURM_STEP_ID"])) % 10000
    env.setdefault("MASTER_PORT", str(port))


def _ranks_are_slurms() -> bool:
    """In NGC's images, a hook of enroot copies SLURM's variables to torchrun's, but leaves out a node's size."""
    env = os.environ
    of_torchrun = (env["RANK"], env.get("LOCAL_RANK"), env["WORLD_SIZE"])
    of_slurm = (env.get("SLURM_PROCID"), env.get("SLURM_LOCALID"), env.get("SLURM_STEP_NUM_TASKS"))
    return "LOCAL_WORLD_SIZE" not in env and of_torchrun == of_slurm


def disable_telemetry() -> None:
    """Keep the libraries from contacting hosts that the user has not asked for."""
    os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", HF_HUB_DISABLE_TELEMETRY="1")
    # Else `datasets` reports each load to a counter on a third host.
    os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
    # Else vLLM probes NVIDIA's host of FlashInfer's kernels, and FlashInfer downloads from it.
    os.environ.setdefault("FLASHINFER_CUBINS_REPOSITORY", "")
    if not os.environ["FLASHINFER_CUBINS_REPOSITORY"]:
        os.environ.setdefault("FLASHINFER_NO_DOWNLOAD", "1")


def prepare_rank(placement: Placement) -> None:
    """Set all the variables that torch, NCCL and vLLM read as they start. Call before importing them."""
    disable_telemetry()
    _use_node_local_caches()
    # vLLM runs inside this process, and reads its device from there.
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", LOCAL_RANK=str(placement.local_rank))
    # The flight recorder then tells a GPU that waits in a collective from one that has not got there.
    os.environ.setdefault("TORCH_NCCL_ENABLE_TIMING", "1")
    set_addresses(one_node=placement.local_size == placement.size)
    replace_net_plugin()


def _use_node_local_caches() -> None:
    """Compiled kernels go to a private folder in the node's temporary one, unless the user has chosen a place."""
    if "TMPDIR" in os.environ:  # A container may lack the host's. Python then takes another, and nvcc fails.
        os.environ["TMPDIR"] = tempfile.gettempdir()

    unset = [variable for variable in _CACHES if variable not in os.environ]
    if not unset:
        return
    folder = Path(tempfile.gettempdir(), f"megatron-grpo-cache-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():  # Its owner could put code into the run.
        raise InputError(f"{folder}, the cache of compiled kernels, belongs to another user: set TMPDIR")
    for variable in unset:
        os.environ[variable] = str(folder / _CACHES[variable])


def order_kernel_launches(parallel: ParallelConfig) -> None:
    """megatron-core overlaps a layer's collectives with its products only if CUDA starts them in the order given."""
    if parallel.tensor > 1 or parallel.context > 1:
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def torchrun_restarts_left() -> int | None:
    """How often torchrun would still start this process again, or None if it has not started it."""
    if not under_torchrun():
        return None
    used = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
    return max(0, int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)) - used)


def die_with_torchrun() -> None:
    """torchrun leaves its processes running when it is killed."""
    if under_torchrun():
        die_with_parent(os.getppid())


def die_with_parent(parent: int) -> None:
    """Have the kernel kill this process when the thread that started it ends, however that ends."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    if os.getppid() != parent:  # It had ended already.
        os._exit(1)


def child_variables() -> dict[str, str]:
    """An environment in which a child imports what this process can, such as a user's modules."""
    paths = [path or os.getcwd() for path in sys.path]  # An empty entry stands for the working directory.
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
