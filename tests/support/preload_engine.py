"""What a fork server does once, so that its ranks start their engines and vision towers quickly."""

import transformers.models.auto.modeling_auto
import transformers.models.auto.processing_auto
import transformers.models.auto.tokenization_auto
import transformers.models.qwen3_vl.modeling_qwen3_vl  # noqa: F401
import vllm.model_executor.layers.quantization.online.base
import vllm.model_executor.models.llama
import vllm.model_executor.models.qwen3_vl
import vllm.v1.core.sched.scheduler
import vllm.v1.engine.llm_engine
import vllm.v1.worker.cpu_worker  # noqa: F401
from vllm.platforms import current_platform

# Each engine would search all loaded modules for the kernels to replace. Modules that load later get the replaced ones.
current_platform.register_triton_kernel_overrides()
type(current_platform).register_triton_kernel_overrides = classmethod(lambda _: None)
