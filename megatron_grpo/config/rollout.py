"""Settings: generating and scoring rollouts."""

from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

from pydantic import Field, field_validator, model_validator

from megatron_grpo.config.base import BelowOne, Count, Natural, Number, Positive, Section, Share

_DEFAULT_MOST_KEPT = 256


class RewardConfig(Section):
    """One reward. A completion's reward is the weighted sum of those that apply."""

    name: str
    """Its name in metrics and rollout files. Default: the function's or the model's name."""
    weight: Number = 1.0
    """Its factor in the sum."""
    function: str | None = None
    """A built-in's name, `file.py:name` or `module:name`. Not needed with `rollout.replay`."""
    model: str | None = None
    """In place of `function`, a sequence classifier with one label: a Hugging Face folder or hub name."""
    kwargs: dict[str, Any] = {}
    """Fixed keyword arguments for the function."""

    @model_validator(mode="before")
    @classmethod
    def _name_after_function(cls, entry: Any) -> Any:
        entry = {"function": entry} if isinstance(entry, str) else entry
        if isinstance(entry, dict) and entry.get("model"):
            return {"name": Path(str(entry["model"])).name, **entry}
        named = isinstance(entry, dict) and entry.get("function")
        return {"name": str(entry["function"]).rpartition(":")[2], **entry} if named else entry


class ScoringConfig(Section):
    """How reward functions run."""

    workers: Count = 2
    """Worker processes for each engine replica, started as needed."""
    timeout: Positive = 60.0
    """Seconds that one call may take before its worker is killed."""
    max_memory_gib: Positive = 16.0
    """Memory that a worker may hold during a call before it is killed. It also applies to environments' workers."""
    max_failure_rate: Share = 0.5
    """Stop when a larger share of completions could not be scored because a function failed."""
    pass_threshold: Number = 1.0
    """A completion is right when its reward is at least this: for pass rates, in the filter and in evaluation."""
    parse_messages: bool = False
    """As TRL does with tools or a `response_template`, give rewards reasoning and tool calls apart from `content`."""


class WorkerSettings(NamedTuple):
    """What the processes that run users' code need to know."""

    rewards: list[RewardConfig]
    scoring: ScoringConfig
    start_timeout: float
    secrets: list[str]
    """What their errors must not quote."""


class McpServerConfig(Section):
    """An MCP server whose tools the model may call."""

    command: list[str] = []
    """A program and its arguments. Each rollout that calls it gets a process, on standard input and output."""
    url: Annotated[str, Field(pattern="^https?://")] | None = None
    """In place of `command`, a running server's Streamable HTTP address."""
    tools: list[str] = []
    """The tools to offer. Default: all."""
    variables: list[str] = []
    """Names of environment variables that the command gets, beside `HOME`, `PATH` and a few like them."""
    key_variable: str | None = None
    """The environment variable that holds the bearer token for `url`."""
    start_timeout: Positive = 60.0
    """Seconds that the server may take to start and to list its tools."""
    shared: bool = False
    """For a server that keeps no state: all rollouts of a worker use one process or session, which costs less."""

    @model_validator(mode="after")
    def _one_transport(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("should have either command or url")
        if self.variables if self.url else self.key_variable:
            raise ValueError("variables go with a command, and key_variable with a url")
        return self


class EnvironmentConfig(Section):
    """Multi-turn rollouts. They are on when there is an `agent`, a `factory` or a tool."""

    agent: str | None = None
    """A function `f(base_url, api_key, prompt, **columns)` that calls the policy through OpenAI's API."""
    host: str = "127.0.0.1"
    """The address on which the agents' endpoint listens. With `0.0.0.0`, other machines can reach it."""
    factory: str | None = None
    """A class, as `file.py:name` or `module:name`, with `reset` and any of `step`, `get_reward` and tool methods."""
    reuse_instances: bool = False
    """As in TRL, give a finished rollout's instance of `factory` to another. Its `reset` must then clear all state."""
    tools: list[str] = []
    """Functions that the model may call, named in the same way, with type hints and a docstring."""
    mcp_servers: list[McpServerConfig] = []
    """MCP servers, whose tools join those."""
    max_turns: Count = 8
    """The model's turns in a conversation. Its tokens in all of them count toward `max_completion_length`."""
    max_length: Count = 4096
    """Tokens that the model may have before it, up to its context. A conversation is cut off there."""
    max_observation_characters: Count | None = None
    """A longer result of a tool loses its middle. Default: only one that leaves no room to answer in `max_length`."""
    timeout: Positive = 30.0
    """Seconds that one call of a tool or of the environment may take, or an agent between two of its calls."""
    workers: Count = 2
    """Worker processes for each engine replica. Each makes one call at a time."""
    _pickled: dict[str, bytes] = {}

    def with_pickled(self, functions: dict[str, bytes]) -> Self:
        """A copy that holds what was given from Python, by the name that stands for each in the settings."""
        copy = self.model_copy()
        copy._pickled = functions
        return copy

    @property
    def pickled(self) -> dict[str, bytes]:
        return self._pickled

    @property
    def active(self) -> bool:
        return bool(self.agent or self.factory or self.tools or self.mcp_servers)


class RolloutConfig(Section):
    """Generation."""

    prompts_per_step: Count = 8
    """Groups that a step trains on, over all ranks."""
    num_generations: Count = 8
    """Completions in a group."""
    max_completion_length: Count = 512
    """Tokens after which a completion is cut off. Where the data holds it, the default is the model's context."""
    temperature: Number = Field(default=1.0, ge=0.01)
    """Divides the logits, in the engine and in the trainer."""
    top_p: Number = Field(default=1.0, gt=0, le=1)
    """Sample from the likeliest tokens that make up this probability. The trainer normalises over the same tokens."""
    top_k: Natural = Field(default=0, le=1024)
    """Likewise from this many likeliest tokens, up to 1,024. 0 means all, but with `top_p` or `min_p` 256."""
    min_p: BelowOne = 0.0
    """Likewise from the tokens that have at least this share of the likeliest one's probability."""
    stop: list[Annotated[str, Field(min_length=1, max_length=256)]] = []
    """A completion or turn also ends with the token that completes one of these strings. It keeps that token."""
    routing_replay: bool = False
    """In a mixture of experts, train each token on the experts that the engine chose for it."""
    replay: Path | None = None
    """Train on the groups in this file. No engine starts and no prompts are read."""
    save: bool = False
    """Write the groups trained on to `rollouts.jsonl`."""
    engine_devices: Natural = 0
    """Further devices, on which engines generate while the model trains. At 0 they share the trainer's."""
    deterministic: bool = False
    """Wait for rewards and for the other replicas at each engine step, so that timing cannot change a run. Slower."""
    max_logprob_mismatch: Positive | None = None
    """Stop when `rollout/logprob_mismatch` is higher. Default: 0.01 in float32, 0.15 in bfloat16, 0.5 with FP8."""
    fp8: bool = False
    """Generate in FP8. vLLM quantises the weights again at each weight sync."""
    offload: bool | None = None
    """Offload the trainer's state while the engine generates, and let the engine sleep in between. Default: on GPUs."""
    transfer_bucket_mib: Positive = 256.0
    """The most that a rank sends or receives at once in the weight sync and the export."""
    vllm_tensor_parallel_size: Count = 1
    """Ranks that form one engine replica."""
    vllm_expert_parallel_size: Count = 1
    """Ranks over which the engines' experts are spread: several whole replicas, which may be on several nodes."""
    vllm_max_num_seqs: Count = 256
    """Most completions that a replica works on at a time. With long ones, its cache allows fewer."""
    vllm_gpu_memory_utilization: Number | None = Field(default=None, gt=0, le=1)
    """Share of each GPU's memory for the engine. Default: 0.7, 0.3 without `offload`, 0.85 with `engine_devices`."""
    vllm_kv_cache_gib: Positive | None = None
    """Size of the engine's cache on each rank. Default: by the share above, or on a CPU by need, up to 2 GiB."""
    vllm_kwargs: dict[str, Any] = {}
    """Further arguments of vLLM's `EngineArgs`. Those that training depends on are refused."""

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @property
    def most_kept(self) -> int:
        """The engine's `top_k`, which bounds the kept sets that it records. 0 where it samples from all tokens."""
        return self.top_k or (_DEFAULT_MOST_KEPT if self.top_p < 1 or self.min_p else 0)

    @property
    def transfer_bucket_bytes(self) -> float:
        return self.transfer_bucket_mib * 2**20

    @property
    def lockstep_replicas(self) -> int:
        """The replicas of an expert group, which make every forward pass together. 1 without expert parallelism."""
        return max(1, self.vllm_expert_parallel_size // self.vllm_tensor_parallel_size)

    @property
    def engine_memory_share(self) -> float:
        default = 0.85 if self.engine_devices else 0.3 if self.offload is False else 0.7
        return self.vllm_gpu_memory_utilization or default
