"""A forward and a backward pass as one differentiable function that `torch.compile` can take whole."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from heedful.kernels.launch import Pass, replayed


def differentiable(name: str, forward: Pass, backward: Pass, fakes: tuple[Pass, Pass], results: int) -> Pass:
    """`forward` takes the arguments and whether gradients are wanted. It returns the output and other `results`,
    followed by what `backward` will need.

    `backward` takes all that `forward` took, the output, those extras, and each result's gradient or None. It returns
    a gradient for each tensor among the arguments. The `fakes` return empty tensors of the same layouts.
    """
    forward, backward = replayed(forward), replayed(backward)

    def remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.places = [place for place, x in enumerate(inputs) if isinstance(x, Tensor)]
        ctx.plain = list(inputs)
        for place in ctx.places:
            ctx.plain[place] = None
        ctx.save_for_backward(*(inputs[place] for place in ctx.places), output[0], *output[results:])
        ctx.mark_non_differentiable(*output[results:])
        ctx.set_materialize_grads(False)

    def differentiate(run: Pass, ctx: Any, grads: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
        saved, count = ctx.saved_tensors, len(ctx.places)
        inputs, found = list(ctx.plain), [None] * len(ctx.plain)
        for place, tensor in zip(ctx.places, saved, strict=False):
            inputs[place] = tensor
        d_out = torch.zeros_like(saved[count]) if grads[0] is None else grads[0]
        for place, grad in zip(ctx.places, run(*inputs, *saved[count:], d_out, *grads[1:results]), strict=True):
            found[place] = grad
        return tuple(found)

    forward_op = torch.library.custom_op(f"heedful::{name}", forward, mutates_args=())
    backward_op = torch.library.custom_op(f"heedful::{name}_backward", backward, mutates_args=())
    forward_op.register_fake(fakes[0])
    backward_op.register_fake(fakes[1])
    forward_op.register_autograd(lambda ctx, *grads: differentiate(backward_op, ctx, grads), setup_context=remember)

    class Eager(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: Any) -> Any:
            output = forward(*inputs)
            remember(ctx, inputs, output)
            return output

        @staticmethod
        @once_differentiable
        def backward(ctx: Any, *grads: Tensor | None) -> Any:
            return differentiate(backward, ctx, grads)

    def call(*inputs: Any) -> Any:
        """Outside the compiler, going through PyTorch's dispatcher would cost as much as a short call's kernels."""
        grad = torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in inputs)
        run = forward_op if torch.compiler.is_compiling() else Eager.apply if grad else forward
        return run(*inputs, grad)[:results]

    return call
