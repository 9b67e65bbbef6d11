"""megatron-core's `GPTModel`, set up to read packs and to give completion log-probs."""

import math
from dataclasses import replace

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.extensions.transformer_engine import TENorm
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt import gpt_layer_specs as specs
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from torch import Tensor

from megatron_grpo.compat.megatron import patch_dispatch
from megatron_grpo.model.families import Architecture
from megatron_grpo.model.layers.attention import SharedPromptAttention
from megatron_grpo.model.layers.elementwise import RMSNorm, SwiGLU
from megatron_grpo.model.layers.experts import GroupedExperts, permute, unpermute
from megatron_grpo.model.layers.logprobs import Scores, token_logprobs
from megatron_grpo.model.packing.pack import Pack
from megatron_grpo.model.weights.mapping import padded_vocab

patch_dispatch(permute, unpermute)


def _layer_spec(config: TransformerConfig) -> tuple[ModuleSpec, type]:
    """A layer, and the kind of norm that follows the last."""
    if config.transformer_impl == "transformer_engine":
        options = {"moe_grouped_gemm": config.moe_grouped_gemm, "qk_layernorm": config.qk_layernorm}
        layer, norm = specs.get_gpt_layer_with_transformer_engine_spec(config.num_moe_experts, **options), TENorm
    else:
        layer, norm = specs.get_gpt_layer_local_spec(num_experts=config.num_moe_experts), RMSNorm
        layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = RMSNorm
        if config.qk_layernorm:
            attention = layer.submodules.self_attention.submodules
            attention.q_layernorm = attention.k_layernorm = RMSNorm
    layer.submodules.self_attention.submodules.core_attention = SharedPromptAttention
    return layer, norm


class PackedGPT(GPTModel):
    """One pipeline chunk."""

    def __init__(self, config: TransformerConfig, architecture: Architecture, chunk: int, group_experts: bool) -> None:
        vp_stage = chunk if config.virtual_pipeline_model_parallel_size else None
        layer, norm = _layer_spec(config)
        super().__init__(
            config,
            TransformerBlockSubmodules([layer] * get_num_layers_to_build(config, vp_stage), norm),
            vocab_size=padded_vocab(architecture, config.tensor_model_parallel_size),
            max_sequence_length=architecture.context,
            pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=vp_stage),
            post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=vp_stage),
            share_embeddings_and_output_weights=architecture.tied,
            position_embedding_type="rope",
            vp_stage=vp_stage,
        )
        self.real_vocab = architecture.vocab
        for layer in self.decoder.layers if group_experts else ():
            layer.mlp.experts = GroupedExperts(config, layer.mlp.num_local_experts)
        for module in self.modules():
            if isinstance(module, MLP) and config.use_te_activation_func:
                module.activation_func = SwiGLU.apply
        if self.post_process:
            # Still called as a module: with overlapped communication, its hook waits for its weight.
            self.output_layer.forward = self._score
        self.rotary_pos_emb.inv_freq = rotary_frequencies(architecture).to(self.rotary_pos_emb.inv_freq.device)

    def forward(self, pack: Pack, temperature: float) -> Tensor | Scores:
        """Hidden states [tokens, 1, h], or from the last chunk the targets' scores."""
        hidden = self.hidden_states(pack)
        return self.output_layer(hidden, pack, temperature) if self.post_process else hidden

    def _score(self, hidden: Tensor, pack: Pack, temperature: float) -> Scores:
        # Both of these add up the vocabulary shards' gradients in the backward pass.
        if self.config.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, tensor_parallel_output_grad=True)
        else:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden)
        hidden = hidden.squeeze(1).index_select(0, pack.rows)
        weight, group = self.output_weight(), self.pg_collection.tp
        # With overlap, DDP must be handed each gradient, to know when a bucket is ready.
        total = None if self.config.no_sync_func else getattr(weight, "main_grad", None)
        scores = token_logprobs(hidden, weight, pack.targets, temperature, self.real_vocab, group, total)
        return Scores._make(self._join_context(values, pack) for values in scores)

    def hidden_states(self, pack: Pack) -> Tensor:
        embedded = self.embedding(pack.token_ids.unsqueeze(0), None) if self.pre_process else None
        if embedded is not None and torch.is_grad_enabled():
            embedded.requires_grad_()  # If it is frozen, activation checkpointing would skip the backward pass.
        angles = torch.outer(pack.positions.float(), self.rotary_pos_emb.inv_freq).unsqueeze(1)
        if self.config.apply_rope_fusion:
            whole = angles.repeat(1, 1, 2).unsqueeze(1)
            return self.decoder(embedded, None, rotary_pos_emb=whole, packed_seq_params=pack.segments)
        rotation = angles.cos().to(self.config.params_dtype), angles.sin().to(self.config.params_dtype)
        return self.decoder(embedded, None, packed_seq_params=replace(pack.segments, rotation=rotation))

    def output_weight(self) -> Tensor:
        tied = self.share_embeddings_and_output_weights
        return self.shared_embedding_or_output_weight() if tied else self.output_layer.weight

    def _join_context(self, values: Tensor, pack: Pack) -> Tensor:
        """Every context rank gets all targets' values and computes the whole loss, but differentiates only its own."""
        if self.config.context_parallel_size == 1:
            return values
        spread = values.new_zeros(len(pack.own)).masked_scatter(pack.own, values)
        return tensor_parallel.reduce_from_tensor_model_parallel_region(spread, self.pg_collection.cp)


def rotary_frequencies(model: Architecture) -> Tensor:
    """[head_dim / 2] radians for each position."""
    frequencies = 1.0 / model.rope_theta ** (torch.arange(0, model.head_dim, 2).float() / model.head_dim)
    scaling = model.rope_scaling
    if model.rope_type == "linear":
        return frequencies / scaling["factor"]
    if model.rope_type == "llama3":
        # Waves that turn often within the original context are kept, slow ones are stretched, the rest blended.
        turns = scaling["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        return torch.lerp(frequencies / scaling["factor"], frequencies, ((turns - low) / (high - low)).clamp(0, 1))
    return frequencies
