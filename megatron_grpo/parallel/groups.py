"""Set up torch.distributed and megatron-core's process groups: NCCL on GPUs, gloo without."""

import os
import socket
from datetime import timedelta

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel

from megatron_grpo.compat import megatron_cpu
from megatron_grpo.compat.processor import keep_freed_memory, limit_kernel_cache, speed_up_float32_products
from megatron_grpo.config import Config
from megatron_grpo.config.model import ParallelConfig
from megatron_grpo.config.scoring_layout import scoring_layout
from megatron_grpo.errors import InputError
from megatron_grpo.parallel.bridge import Bridge
from megatron_grpo.parallel.world import World
from megatron_grpo.runtime.placement import Placement


def init_distributed(config: Config, placement: Placement) -> tuple[World, Bridge | None]:
    """Join the job's other ranks.

    In an asynchronous run, the world is this rank's side alone, and the bridge leads to the other.
    """
    timeout = timedelta(seconds=config.parallel.collective_timeout)
    device = _device(placement)
    store = dist.PrefixStore(placement.attempt, _store(placement, timeout))

    engines = config.rollout.engine_devices
    trainers = placement.size - engines
    trains = placement.rank < trainers
    rank = placement.rank if trains else placement.rank - trainers
    size = trainers if trains else engines
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))  # vLLM reads its place from these.
    side_store = dist.PrefixStore("trainer" if trains else "engine", store)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=side_store, rank=rank, world_size=size, timeout=timeout)

    if trains:
        init_model_parallel(config.parallel, config.seed)
    elif any(reward.model for reward in config.rewards):
        init_model_parallel(scoring_layout(config), config.seed)

    world = World(rank, size, device, dist.new_group(backend="gloo", timeout=timeout), timeout)
    if not engines:
        return world, None
    return world, Bridge(store, placement.rank, placement.size, trainers, device, timeout)


def init_model_parallel(parallel: ParallelConfig, seed: int, gloo_groups: bool = True) -> None:
    """Make megatron-core's process groups from torch's default one, and seed its generators."""
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=parallel.tensor,
        pipeline_model_parallel_size=parallel.pipeline,
        virtual_pipeline_model_parallel_size=parallel.interleaving,
        context_parallel_size=parallel.context,
        expert_model_parallel_size=parallel.expert,
        expert_tensor_parallel_size=1,
        distributed_timeout_minutes=parallel.collective_timeout / 60,
        create_gloo_process_groups=gloo_groups,
    )
    torch.manual_seed(seed)
    tensor_parallel.model_parallel_cuda_manual_seed(seed)


def model_copy_group(dp_ranks: list[int], timeout: timedelta) -> dist.ProcessGroup:
    """The ranks that hold one copy of the model with this one, given each rank's data rank. All call this together.

    megatron-core has no group that spans the tensor, context and pipeline ranks.
    """
    copies: dict[int, list[int]] = {}
    for rank, dp_rank in enumerate(dp_ranks):
        copies.setdefault(dp_rank, []).append(rank)
    group, _ = dist.new_subgroups_by_enumeration(list(copies.values()), timeout)
    return group


def destroy_distributed() -> None:
    parallel_state.destroy_model_parallel()
    # vLLM destroys the default group when it shuts down.
    if dist.is_initialized():
        dist.destroy_process_group()


def _device(placement: Placement) -> torch.device:
    """Choose this rank's device, and prepare the libraries for it."""
    torch.set_float32_matmul_precision("highest")  # NGC's images set a variable that makes TF32 the default.
    if not torch.cuda.is_available():
        megatron_cpu.patch_megatron()
        keep_freed_memory()
        limit_kernel_cache()
        speed_up_float32_products()
        return torch.device("cpu")
    if placement.local_rank >= torch.cuda.device_count():
        raise InputError(
            f"local rank {placement.local_rank} has no GPU: it sees {torch.cuda.device_count()}. "
            "Use a smaller layout, and let each rank see all of its node's GPUs"
        )
    torch.cuda.set_device(placement.local_rank)
    return torch.device("cuda", placement.local_rank)


def _store(placement: Placement, timeout: timedelta) -> dist.Store:
    """The key-value store at which the ranks meet."""
    address = os.environ.get("MASTER_ADDR", "")
    port = os.environ.get("MASTER_PORT", "")
    torchrun_hosts = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    hosts = placement.rendezvous == "env://" and placement.rank == 0 and not torchrun_hosts
    on_one_machine = placement.local_size == placement.size or address in ("127.0.0.1", "localhost")
    try:
        if hosts and on_one_machine:
            # torch would listen on every interface.
            family, *_, where = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0]
            listener = socket.create_server(where, family=family).detach()
            return dist.TCPStore(address, int(port), placement.size, True, timeout, master_listen_fd=listener)
        store, *_ = next(dist.rendezvous(placement.rendezvous, placement.rank, placement.size, timeout=timeout))
        return store
    except (OSError, dist.DistNetworkError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"the ranks cannot meet at MASTER_ADDR {address} and MASTER_PORT {port}: {cause}") from None
