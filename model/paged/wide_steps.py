"""Linear maps on a GPU, for enough rows that cuBLAS is quickest."""

from torch import Tensor

from heedful.kernels.prefill.gate import swiglu
from heedful.model.attention import Norm
from heedful.model.lm_config import Activation
from heedful.model.steps import Step


class WideStep(Step):
    """For states [rows, width]. It adds to the residual in place."""

    def project(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        norm: Norm | None = None,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        if activation == "swiglu":
            return swiglu(super().project(x, weight, bias, norm=norm))
        if residual is not None and bias is None:
            return residual.addmm_(x, weight.T)
        return super().project(x, weight, bias, norm=norm, activation=activation, residual=residual)
