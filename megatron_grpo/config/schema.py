"""Every setting, with its default and meaning. Rules that span settings are in `rules`."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field, field_validator

from megatron_grpo.config.base import BelowOne, Count, Natural, NonNegative, Number, Positive, Section, Share


class ModelConfig(Section):
    """The model to train."""

    path: str
    """A Hugging Face folder or hub name, or a Megatron checkpoint that `convert` or a run wrote."""
    revision: str | None = None
    """A hub model's branch, tag or commit. Default: `main`."""
    tokenizer: str | None = None
    """A Hugging Face folder or hub name, or a SentencePiece `.model` file. Default: the model's own."""
    dtype: Literal["bfloat16", "float32"] = "bfloat16"
    """Type of weights and activations. Master weights, summed gradients and Adam's state are always float32."""
    recompute: Literal["none", "selective", "full"] = "none"
    """Activations to compute again in the backward pass: none, attention's, or whole layers."""
    fp8: Literal["delayed", "tensorwise", "blockwise", "mxfp8"] | None = None
    """Transformer Engine's recipe for the layers' matrix products, in the policy and the reference."""
    fp8_emulate: bool = False
    """Rehearse FP8's rounding without its hardware. This is slower than bfloat16."""
    bf16_first_layers: Natural = 0
    """Layers at the start that stay out of FP8."""
    bf16_last_layers: Natural = 0
    """Layers at the end that stay out of FP8."""
    fused_kernels: bool = True
    """Use grouped experts, fused gradient accumulation, and on GPUs in bfloat16 Transformer Engine's layers."""


class DatasetConfig(Section):
    """One set of prompts."""

    path: str
    """A prompt file, a data set's folder, or a hub data set's name."""
    name: str | None = None
    """Label in evaluation, for rows with no `data_source`. Default: the file's name."""
    weight: Positive = 1.0
    """This source's share of the prompts drawn, relative to the others."""
    subset: str | None = None
    """A data set's configuration, such as `main`."""
    split: str | None = None
    """A data set's split. Default: `train`, and `test` for evaluation."""


class PromptFiles(Section):
    """Where prompts come from."""

    path: str | None = None
    """A prompt file, a data set's folder, or a hub data set's name."""
    subset: str | None = None
    """A data set's configuration, such as `main`."""
    split: str | None = None
    """A data set's split. Default: `train`, and `test` for evaluation."""
    sources: list[DatasetConfig] = []
    """Several sources, in place of `path`."""

    @property
    def datasets(self) -> list[DatasetConfig]:
        return [DatasetConfig(path=self.path, subset=self.subset, split=self.split)] if self.path else self.sources


class DataConfig(PromptFiles):
    """Training prompts, and how all prompts are read."""

    shuffle: bool = True
    """Draw each pass over a source in a new seeded order."""
    max_prompt_length: Count | None = None
    """Longer prompts are left out and counted. Default: what the model's context leaves beside a completion."""
    max_rejected_rate: Share = 0.01
    """In a source of over 20,000 rows, those that the template rejects are skipped up to this share."""
    prompt_column: str | None = None
    """The column with the prompt. Default: `prompt`, else `question` or `problem`."""
    answer_column: str | None = None
    """The column that rewards get as `answer`. Default: `answer`, else verl's ground truth, else `solution`."""
    system_prompt: str | None = None
    """A system message for each prompt that has none."""
    chat: bool | None = None
    """Make text prompts a user's message. Default: yes, but not for a `prompt` column with no `system_prompt`."""
    chat_template: str | None = None
    """A Jinja chat template to use in place of the model's."""
    chat_template_kwargs: dict[str, Any] = {}
    """Extra variables for the chat template."""

    @property
    def template_options(self) -> dict[str, Any]:
        return self.chat_template_kwargs | ({"chat_template": self.chat_template} if self.chat_template else {})


class RewardConfig(Section):
    """One reward. A completion's reward is the weighted sum of those that apply."""

    name: str
    """Its name in metrics and rollout files. Default: the function's name."""
    weight: Number = 1.0
    """Its factor in the sum."""
    function: str | None = None
    """A built-in's name, `file.py:name` or `module:name`. Not needed with `rollout.replay`."""
    kwargs: dict[str, Any] = {}
    """Fixed keyword arguments for the function."""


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


class EnvironmentConfig(Section):
    """Multi-turn rollouts. They are on when there is a `factory` or a tool."""

    factory: str | None = None
    """A class, as `file.py:name` or `module:name`, with `reset` and any of `step`, `get_reward` and tool methods."""
    tools: list[str] = []
    """Functions that the model may call, named in the same way, with type hints and a docstring."""
    max_turns: Count = 8
    """The model's turns in a conversation. Its tokens in all of them count toward `max_completion_length`."""
    max_length: Count = 4096
    """Tokens that the model may have before it, up to its context. A conversation is cut off there."""
    max_observation_characters: Count = 4000
    """A tool's result is cut to this length."""
    timeout: Positive = 30.0
    """Seconds that one call of a tool or of the environment may take."""
    workers: Count = 2
    """Worker processes for each engine replica. Each makes one call at a time."""

    @property
    def active(self) -> bool:
        return bool(self.factory or self.tools)


class RolloutConfig(Section):
    """Generation."""

    prompts_per_step: Count = 8
    """Groups that a step trains on, over all ranks."""
    num_generations: Count = 8
    """Completions in a group."""
    max_completion_length: Count = 512
    """Tokens after which a completion is cut off."""
    temperature: Number = Field(default=1.0, ge=0.01)
    """Divides the logits, in the engine and in the trainer."""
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
    """Generate in FP8. vLLM quantises the weights again at each transfer."""
    offload: bool | None = None
    """The engine and the trainer's state take turns on the device. Default: on GPUs."""
    transfer_bucket_mib: Positive = 256.0
    """Weights go to the engine in buckets of this size, or one tensor where that is larger."""
    vllm_tensor_parallel_size: Count = 1
    """Ranks that form one engine replica."""
    vllm_max_num_seqs: Count = 256
    """Completions that a replica works on at a time."""
    vllm_gpu_memory_utilization: Number | None = Field(default=None, gt=0, le=1)
    """Share of each GPU's memory for the engine. Default: 0.7, 0.3 without `offload`, 0.85 with `engine_devices`."""
    vllm_kv_cache_gib: Positive | None = None
    """Size of the engine's cache on each rank. Default: from the share above on a GPU, at most 2 GiB on a CPU."""

    @property
    def engine_memory_share(self) -> float:
        default = 0.85 if self.engine_devices else 0.3 if self.offload is False else 0.7
        return self.vllm_gpu_memory_utilization or default


class SamplingConfig(Section):
    """Dynamic sampling. The other keys need `dynamic: true`, but `max_staleness` also bounds asynchronous runs."""

    dynamic: bool = False
    """Replace groups that have no learning signal."""
    max_groups_per_step: Count | None = None
    """Most groups that a step may generate or look at, over all replicas. Default: 16 x `prompts_per_step`."""
    on_exhausted: Literal["train", "skip", "error"] = "train"
    """At that bound: train on what there is, keep it for the next step, or save the model and stop."""
    max_empty_steps: Count = 10
    """Stop after this many steps in a row that found no useful group."""
    max_staleness: Natural = 2
    """Most policy versions by which a trained token may lag. 0 is strictly on-policy."""
    lookahead: NonNegative | None = None
    """Batches to generate ahead where engines have room. Default: 0.75 x `max_staleness`."""
    filter_reward: str | None = None
    """The reward, or key of a reward's dict, that the filter reads. Default: the weighted sum, before shaping."""
    tolerance: NonNegative = 1e-6
    """Rewards this close count as equal. Relative for rewards beyond 1 in size."""
    min_pass_rate: Share = 0.0
    """Drop groups with a lower share of right completions."""
    max_pass_rate: Share = 1.0
    """Drop groups with a higher share of right completions."""
    filter_function: str | None = None
    """Your own further test of a group: `f(rewards, completion_ids, prompt_ids) -> bool`."""
    screen_generations: Count | None = None
    """Sample this many completions first, and finish the group only if their rewards differ."""
    max_extra_generations: Natural = 0
    """Further completions to try for a group with equal rewards, before it is given up."""
    buffer_size: Natural = 0
    """Trained groups to keep for reuse. 0 switches the replay buffer off."""
    buffer_share: BelowOne = 0.25
    """Share of a batch taken from the buffer before generating. At the bound, the buffer also fills the rest."""
    buffer_max_reuse: Count = 1
    """Times that a group may come back from the buffer."""
    buffer_max_age: Count | None = None
    """Most policy versions by which a buffered group may lag. Default and upper limit: `max_staleness`."""
    skip_probability: Share = 0.0
    """Chance of passing over a prompt whose recent groups had no signal."""
    skip_after: Count = 1
    """Groups in a row without signal after which a prompt may be passed over."""
    max_skips: Count = 4
    """A prompt passed over this many times in a row is taken again."""


class AdvantageConfig(Section):
    """From rewards to advantages."""

    estimator: Literal["mean", "median", "leave_one_out", "gae", "vineppo"] = "mean"
    """The baseline taken from a completion's reward. `gae` and `vineppo` give tokens advantages of their own."""
    scale_rewards: Literal["group", "batch", "none"] = "group"
    """Divide by the standard deviation of the group, of the batch, or not. `true` is `group`, `false` is `none`."""
    multi_objective_aggregation: Literal["sum_then_normalize", "normalize_then_sum"] = "sum_then_normalize"
    """Sum the rewards first, or normalise each in its group first and their sum over the batch."""
    gamma: Share = 1.0
    """GAE's discount."""
    gae_lambda: Share = 1.0
    """GAE's lambda."""
    value_samples: Count | None = None
    """Continuations that estimate the value before each step of a completion. Default: 4 for `vineppo`, else none."""
    step_separator: str = Field(default="\n", min_length=1)
    """A step of a completion ends with a token whose text holds this."""
    max_value_steps: Count = 8
    """Most steps in a completion. Where it has more, neighbours are joined."""
    function: str | None = None
    """Your own estimator, in place of baseline and scaling: `f(rewards, lengths) -> advantages` for one group."""
    overlong_buffer_length: Natural = 0
    """DAPO's soft penalty grows over this many last tokens of `max_completion_length`."""
    overlong_penalty: NonNegative = 1.0
    """That penalty at `max_completion_length`."""
    truncation_penalty: NonNegative = 0.0
    """Taken from the reward of a completion that was cut off."""

    @property
    def continuations(self) -> int:
        """For each step's value. 0 where no values are estimated."""
        return self.value_samples or (4 if self.estimator == "vineppo" else 0)

    @field_validator("scale_rewards", mode="before")
    @classmethod
    def _spellings(cls, value: Any) -> Any:
        if not isinstance(value, bool | str):
            return value
        word = str(value).strip().lower()
        return {"true": "group", "false": "none"}.get(word, word)


class LossConfig(Section):
    """The objective."""

    loss_type: Literal["grpo", "dapo", "dr_grpo", "bnpo", "cispo", "sapo", "luspo", "vespo", "dpo"] = "dapo"
    """The per-token term and how tokens are averaged."""
    epsilon: NonNegative = 0.2
    """The ratio is clipped below at 1 - `epsilon`."""
    epsilon_high: NonNegative | None = None
    """The ratio is clipped above at 1 + this (for `cispo`, at this). Default: `epsilon`."""
    delta: Number | None = Field(default=None, gt=1)
    """Two-sided clip: an upper limit on the unclipped ratio."""
    dual_clip: Number | None = Field(default=None, gt=1)
    """Dual clip: with a negative advantage, a token's loss is at most this many times its size."""
    beta: NonNegative = 0.0
    """Weight of the KL term, or DPO's beta. At 0 no reference model is built."""
    use_bias_correction_kl: bool = True
    """Multiply the KL estimate by the token's ratio."""
    importance_sampling_level: Literal["token", "sequence"] = "token"
    """One ratio for each token, or their geometric mean for each completion (GSPO)."""
    mask_truncated_completions: bool = False
    """Leave completions that were cut off out of the loss."""
    entropy_coef: Number = 0.0
    """Weight of the entropy bonus."""
    router_aux_loss_coef: NonNegative = 0.0
    """Weight of the experts' balancing loss. It costs each update a forward pass."""
    top_entropy_quantile: Share = 1.0
    """Keep the policy term only for this share of tokens, those with the highest entropy."""
    off_policy_mask_threshold: NonNegative | None = None
    """Drop completions with a negative advantage whose mean log-prob is this far under the engine's."""
    sapo_temperature_pos: Positive = 1.0
    """SAPO's temperature for positive advantages."""
    sapo_temperature_neg: Positive = 1.05
    """SAPO's temperature for negative advantages."""
    vespo_k_pos: Number = 2.0
    """VESPO's exponent for positive advantages."""
    vespo_lambda_pos: Positive = 3.0
    """VESPO's decay for positive advantages."""
    vespo_k_neg: Number = 3.0
    """VESPO's exponent for negative advantages."""
    vespo_lambda_neg: Positive = 2.0
    """VESPO's decay for negative advantages."""
    vllm_importance_sampling_correction: bool = True
    """Weight the policy term by the ratio of the trainer's probability to the engine's."""
    vllm_importance_sampling_mode: Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"] = (
        "token_truncate"
    )
    """That ratio by token or completion, clamped or zeroed outside its limits. Unset, a resumed run keeps its own."""
    vllm_importance_sampling_clip_min: NonNegative | None = None
    """Lower limit of that ratio."""
    vllm_importance_sampling_clip_max: Positive | None = 3.0
    """Upper limit of that ratio."""
    staleness_clip_max: Number = Field(default=2.0, ge=1)
    """Upper limit of the ratio that corrects a token sampled from older weights."""
    function: str | None = None
    """Your own per-token policy term: `f(logprobs, old_logprobs, advantages, sequence) -> tensor`."""
    token_weight_function: str | None = None
    """Your own factors on the policy term: `f(prompt_ids, completion_ids) -> one number for each token`."""

    @property
    def upper_epsilon(self) -> float:
        """`epsilon_high`, or its default."""
        return self.epsilon if self.epsilon_high is None else self.epsilon_high


class ReferenceConfig(Section):
    """Moving the reference on a schedule, as in TRL."""

    sync_ref_model: bool = False
    """Mix the policy into the reference at intervals."""
    ref_model_mixup_alpha: Share = 0.6
    """The policy's share in that mix."""
    ref_model_sync_steps: Count = 512
    """The interval, in rollout steps."""


class GuardsConfig(Section):
    """Controls for long runs."""

    horizon: Count = 20
    """Steps that the moving averages of KL and entropy span, and the least between two resets that they cause."""
    kl_target: Positive | None = None
    """Reset when the average KL is above this."""
    entropy_floor: Positive | None = None
    """Reset when the average entropy is below this."""
    reset_steps: Count | None = None
    """Reset this many rollout steps after the last reset."""
    eval_patience: Count | None = None
    """Reset after this many evaluations in a row with no new best `eval/reward`."""
    reset_alpha: Number = Field(default=1.0, gt=0, le=1)
    """The policy's share in the reference after a reset. 1 is a hard copy."""
    reset_optimizer: bool = False
    """A reset also clears Adam's state."""
    adaptive_kl_target: Positive | None = None
    """Raise `beta` while KL is above this, and lower it while KL is below."""
    max_nonfinite_updates: Count = 3
    """Stop after this many updates in a row were skipped for a non-finite gradient."""

    @property
    def resets(self) -> bool:
        """Whether any guard can cause a reset."""
        return bool(self.kl_target or self.entropy_floor or self.reset_steps or self.eval_patience)


class OptimizerConfig(Section):
    """AdamW and its schedule."""

    learning_rate: NonNegative = 1e-6
    """The peak learning rate."""
    lr_scheduler_type: Literal["linear", "cosine", "constant", "constant_with_warmup"] = "linear"
    """The course after warm-up. `linear` and `cosine` end at 0."""
    warmup_steps: Natural = 0
    """Optimizer updates over which the rate rises from 0, with every schedule."""
    adam_beta1: BelowOne = 0.9
    """Decay of the first moment."""
    adam_beta2: BelowOne = 0.999
    """Decay of the second moment."""
    adam_epsilon: Positive = 1e-8
    """Added to the denominator."""
    weight_decay: NonNegative = 0.0
    """Decoupled weight decay. Norms and biases get none."""
    max_grad_norm: NonNegative = 1.0
    """Clip the gradient to this norm. 0 switches clipping off."""
    steps_per_generation: Count = 1
    """Mini-batches of whole groups in a step's batch, each with an update of its own."""
    num_iterations: Count = 1
    """Passes over those mini-batches."""


class ParallelConfig(Section):
    """The layout. It changes speed and memory, never the result."""

    tensor: Count = 1
    """Ranks that share each layer."""
    sequence: bool = False
    """Also split norms and residuals over the tensor ranks. Always on for a mixture of experts."""
    context: Count = 1
    """Ranks that share each micro-batch's tokens."""
    expert: Count = 1
    """Ranks over which the experts are spread. They are among the tensor, context and data ranks."""
    pipeline: Count = 1
    """Pipeline stages."""
    virtual_pipeline: Count = 1
    """Interleaved model chunks on each stage."""
    layers_per_stage: list[Natural] | None = None
    """Layers in each of the `pipeline` x `virtual_pipeline` chunks, in model order. Default: as even as possible."""
    data: Count | None = None
    """Copies of the model. Default: as many as the launcher's ranks allow, or 1 with no launcher."""
    max_tokens_per_microbatch: Count = 4096
    """Token budget of a micro-batch. A longer sequence gets a micro-batch to itself."""
    overlap: bool | None = None
    """Sum gradients and gather weights while computing. Default: on GPUs."""
    timeout: Positive = 1800.0
    """Seconds to wait for another rank, or for one step of the engine, before the job ends."""

    @property
    def interleaving(self) -> int | None:
        """`virtual_pipeline` as megatron-core takes it."""
        return self.virtual_pipeline if self.virtual_pipeline > 1 else None

    @property
    def model_ranks(self) -> int:
        return self.tensor * self.pipeline * self.context

    @property
    def ranks(self) -> int:
        return self.model_ranks * (self.data or 1)


class CheckpointConfig(Section):
    """Checkpoints. A run also saves after its last step, and when it is told to stop."""

    save: bool = True
    """Write checkpoints. Without them a run cannot resume."""
    save_steps: Count | None = None
    """Save at this interval of rollout steps."""
    save_minutes: Positive | None = 30.0
    """Save after a step that ends this long after the last save."""
    keep: Count | None = 2
    """The newest checkpoints to keep. `null` keeps all."""
    keep_best: bool = False
    """Also save and keep the step with the highest `eval/reward`."""
    background: bool = True
    """Copy the state to host memory, and write it while training goes on."""
    time_limit_minutes: Positive | None = None
    """Save and stop in time for this limit, counted from the job's start. Default: SLURM's, where it is known."""
    margin_minutes: NonNegative = 5.0
    """Time to leave before that limit, beyond what the longest step and save so far would take."""


class ProfileConfig(Section):
    """Measuring speed."""

    steps: list[Count] = []
    """Record a torch.profiler trace of these steps, in `profile/`."""
    ranks: list[Natural] = [0]
    """The ranks that record it."""
    peak_tflops: Positive | None = None
    """One device's rate, of which `speed/mfu` is a share. Default: that of a matrix product, measured at the start."""


class WandbConfig(Section):
    """Weights & Biases, as a further logger. It needs the extra `wandb`, and reads its key from the environment."""

    project: str | None = None
    """The project to log to. Without one, nothing is sent."""
    entity: str | None = None
    """The team. Default: your own."""
    name: str | None = None
    """The run's name. Default: that of `output_dir`."""


class EvalConfig(PromptFiles):
    """Evaluation on held-out prompts. It runs after the last step if there are any."""

    steps: Count | None = None
    """Also evaluate at this interval of rollout steps."""
    on_start: bool = True
    """Also evaluate before the first step."""
    max_prompts: Count | None = None
    """Use only this many first rows of each source."""
    num_generations: Count = 1
    """Completions for each prompt: the k of avg@k, pass@k and maj@k."""
    temperature: NonNegative | None = None
    """0 is greedy. Default: `rollout.temperature`."""
    top_p: Number = Field(default=1.0, gt=0, le=1)
    """Sample from the likeliest tokens that make up this probability."""
    top_k: Natural = 0
    """Sample from this many likeliest tokens. 0 means all."""
    max_completion_length: Count | None = None
    """Default: `rollout.max_completion_length`."""
    reward: str | None = None
    """The reward, or key of a reward's dict, that decides what is right. Default: the main one (docs/data.md)."""


class Config(Section):
    """A run."""

    max_steps: Count = 100
    """Rollout steps."""
    output_dir: Path = Path("output")
    """The run's folder."""
    seed: Natural = 42
    """Seeds the order of prompts and all sampling."""
    model: ModelConfig
    data: DataConfig = DataConfig()
    rewards: list[RewardConfig] = []
    scoring: ScoringConfig = ScoringConfig()
    environment: EnvironmentConfig = EnvironmentConfig()
    rollout: RolloutConfig = RolloutConfig()
    sampling: SamplingConfig = SamplingConfig()
    advantage: AdvantageConfig = AdvantageConfig()
    loss: LossConfig = LossConfig()
    reference: ReferenceConfig = ReferenceConfig()
    guards: GuardsConfig = GuardsConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    parallel: ParallelConfig = ParallelConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    profile: ProfileConfig = ProfileConfig()
    wandb: WandbConfig = WandbConfig()
    eval: EvalConfig = EvalConfig()

    @field_validator("rewards", mode="before")
    @classmethod
    def _name_after_function(cls, entries: Any) -> Any:
        if not isinstance(entries, list):
            return entries
        entries = [{"function": entry} if isinstance(entry, str) else entry for entry in entries]
        return [
            {"name": str(entry["function"]).rpartition(":")[2], **entry}
            if isinstance(entry, dict) and entry.get("function")
            else entry
            for entry in entries
        ]

    def changed(self, section: str, **values: Any) -> "Config":
        """A copy with other values in one section, unchecked."""
        return self.model_copy(update={section: getattr(self, section).model_copy(update=values)})

    @property
    def uses_fp8(self) -> bool:
        return bool(self.model.fp8) or self.rollout.fp8

    @property
    def reward_weights(self) -> dict[str, float]:
        return {"chosen": 1.0} if self.reads_pairs else {reward.name: reward.weight for reward in self.rewards}

    @property
    def deciding_rewards(self) -> list[str]:
        """In evaluation, the first of these that applies to a completion decides. If none is named, the sum does."""
        if self.eval.reward:
            return [self.eval.reward]
        if len(self.rewards) < 2 or self.scoring.pass_threshold != 1:  # Another threshold was chosen for the sum.
            return []
        of_the_task = [
            each
            for each in self.rewards
            if each.weight > 0 and "format" not in f"{each.name} {(each.function or '').rpartition(':')[2]}".lower()
        ]
        return [each.name for each in sorted(of_the_task or self.rewards, key=lambda each: -each.weight)]

    @property
    def reads_pairs(self) -> bool:
        """Whether DPO's pairs come from `data`."""
        return self.loss.loss_type == "dpo" and not self.rewards

    @property
    def generates(self) -> bool:
        return not (self.rollout.replay or self.reads_pairs)

    def offloads(self, on_gpu: bool) -> bool:
        shares_devices = self.generates and not self.rollout.engine_devices
        return shares_devices and (on_gpu if self.rollout.offload is None else self.rollout.offload)

    @property
    def ranks(self) -> int:
        """The trainer's, and then the engines' if they have their own."""
        return self.parallel.ranks + self.rollout.engine_devices
