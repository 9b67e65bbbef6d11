"""The multi-tensor kernels behind Transformer Engine's Adam, and megatron-core's gradient norm and clipping."""

import torch

KERNELS = ("multi_tensor_adam", "multi_tensor_l2norm", "multi_tensor_scale")


def _flat(lists):
    """Each parameter's tensors. The kernels read them as flat memory, with one type for each list."""
    assert lists[0] and all(len({tensor.dtype for tensor in tensors}) == 1 for tensors in lists)
    for tensors in zip(*lists, strict=True):
        assert all(tensor.is_contiguous() and tensor.numel() == tensors[0].numel() for tensor in tensors)
        yield [tensor.data.view(-1) for tensor in tensors]


def multi_tensor_l2norm(_chunk_size, _skip, lists, per_tensor=False):
    norms = torch.stack([tensor.norm(dtype=torch.float32) for (tensor,) in _flat(lists)])
    return norms.norm().reshape(1), norms if per_tensor else norms[:0]


def multi_tensor_scale(_chunk_size, _skip, lists, scale):
    for source, target in _flat(lists):
        torch.mul(source, scale, out=target)


def multi_tensor_adam(_chunk_size, _skip, lists, rate, beta1, beta2, eps, step, decoupled, corrects_bias, decay):
    """AdamW (Loshchilov and Hutter 2019, algorithm 2)."""
    assert isinstance(step, int) and decoupled and corrects_bias
    for grad, weight, mean, square in _flat(lists):
        mean.lerp_(grad, 1 - beta1)
        square.lerp_(grad.square(), 1 - beta2)
        spread = (square / (1 - beta2**step)).sqrt_().add_(eps)
        weight.mul_(1 - rate * decay).addcdiv_(mean, spread, value=-rate / (1 - beta1**step))
