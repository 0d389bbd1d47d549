"""What a linear layer or an embedding of a native model turns into when its weight arrives quantized."""

from __future__ import annotations

from typing import Any

import comfy.ops
import torch
import torch.nn.functional as F
from comfy_kitchen.tensor import QuantizedTensor

from ...loaders.checkpoint import Notice
from ...ops.kernels.call import activate, smooth
from ...ops.linear import linear
from ...ops.lora.side_branch import SideBranch
from ...ops.tensor.custom_ops import dequantize
from ...ops.tensor.layout import is_packed
from .. import model_reports
from . import internals
from .storage import MovesParameters, QuantizedModule, quantized_modules

_EXACT_GENERATION = Notice(
    "This text encoder is writing text with matmul=exact, which is much slower than ComfyUI's own loader is at that.",
    "Set matmul to auto on its loader to write text with the fast kernels.",
)


class QuantizedLinear(QuantizedModule):
    """A layer in one of our layouts, and the base of those in kitchen's."""

    @property
    def is_wrapped(self) -> bool:
        """Whether other code, such as a bypass LoRA, has hooked the layer or taken the place of its `forward`."""
        if self._forward_hooks or self._forward_pre_hooks:  # type: ignore[attr-defined]
            return True
        replaced = self.__dict__.get("forward")  # Such code restores the method by setting it again.
        return replaced is not None and getattr(replaced, "__func__", None) is not type(self).forward

    def forward(self, input: torch.Tensor, *args: Any, input_act: str | None = None, **kwargs: Any) -> torch.Tensor:
        if not self.needs_forward and input_act is None:
            return super().forward(input, *args, **kwargs)  # type: ignore[misc]
        comfy.ops.run_every_op()
        if self.pre_quant_scale is not None and self.host_functions():
            return self._forward_with_whole_weight(activate(input, input_act))
        weight, bias, stream = self.fetch_stored(input, input.dtype)
        try:
            return self.run(input, self._for_input(weight, input.dtype), bias, input_act=input_act)
        finally:
            internals.release_weights(self, weight, bias, stream)

    def _forward_with_whole_weight(self, input: torch.Tensor) -> torch.Tensor:
        """What other nodes' weight functions add must not be multiplied by the smoothing."""
        weight, bias, stream = self.fetch_unwatched(input, input.dtype)
        try:
            return F.linear(input, weight.to(input.dtype), bias)
        finally:
            internals.release_weights(self, weight, bias, stream)

    def _for_input(self, weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return weight if isinstance(weight, QuantizedTensor) else weight.to(dtype)

    def can_use_quantized_matmul(self, *args: Any, **kwargs: Any) -> bool:
        """Newer hosts ask this to turn kernels on while a text encoder writes text. Our `matmul` option decides."""
        model = None if self.loaded_in is None else self.loaded_in()
        if self.options.matmul == "exact" and model is not None:
            model_reports.warn(model, _EXACT_GENERATION, once=True)
        return False


class KitchenLinear(QuantizedLinear):
    """A layer in one of ComfyUI's own formats, such as INT8. With nothing to add, it runs as the stock one does."""

    host_runs_format: bool  # False where comfy-kitchen has the format and this ComfyUI has not.

    @property
    def exact_because(self) -> str:
        """For the report: why its activations stay unquantized, if they do."""
        if self.activation_dtype is not None and self._host_unpacks_for(self.activation_dtype):
            return self.kept_exact_because or "ComfyUI unpacks it to compute in another precision"
        return self.kept_exact_because

    def _host_unpacks_for(self, dtype: torch.dtype) -> bool:
        return dtype != self._parameters["weight"].dtype and internals.has_forced_dtype(self)

    @property
    def needs_forward(self) -> bool:
        return bool(self.kept_exact_because) or self.is_more_than_its_weight or not self.host_runs_format

    def guard_weight(self) -> None:
        super().guard_weight()
        internals.force_forward(self, "wrapped", self.is_wrapped)

    def _for_input(self, weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        as_floats = self.kept_exact_because or self._host_unpacks_for(dtype)
        if weight.dtype != dtype:
            weight = weight.to(dtype)
        return dequantize(weight) if as_floats else weight


class InputQuantizingLinear(KitchenLinear):
    """For a format of a newer ComfyUI whose kernel takes only an input in the weight's own layout."""

    def multiply(  # type: ignore[override]
        self,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        *,
        smoothing: torch.Tensor | None,
        branch: SideBranch | None,
        input_act: str | None,
        layer_key: torch.Tensor | None,
    ) -> torch.Tensor:
        if not isinstance(weight, QuantizedTensor) or x.requires_grad:
            return linear(x, weight, bias, smoothing=smoothing, branch=branch, input_act=input_act)
        x, scale = activate(x, input_act), getattr(self, "input_scale", None)
        quantized = QuantizedTensor.from_float(
            smooth(x, smoothing).reshape(-1, x.shape[-1]),
            weight._layout_cls,
            scale=None if scale is None else scale.to(x.device),
        )
        y = F.linear(quantized, weight, bias).reshape(*x.shape[:-1], -1)
        return y if branch is None else branch.add_to(y, x)


class QuantizedEmbedding(MovesParameters, QuantizedModule):
    """Decodes only the rows that are looked up, and adds its LoRAs' rows to them."""

    pre_quant_scale = None
    quant_format = None  # Newer hosts ask it of any quantized embedding.

    def forward(self, input: torch.Tensor, out_dtype: torch.dtype | None = None) -> torch.Tensor:
        comfy.ops.run_every_op()
        dtype = out_dtype or self._parameters["weight"].dtype
        weight, bias, stream = self.fetch_stored(input, dtype)
        try:
            if self.rewrite is not None or (self.stack is not None and not self.stack.is_branch_alone):
                return F.embedding(input, self.whole_weight(weight, torch.float32)).to(dtype)
            rows = _look_up(input, weight, dtype)
        finally:
            internals.release_weights(self, weight, bias, stream)
        if (branch := self.side_branch) is None:
            return rows
        down, up, gains = (each.to(rows.device) for each in (branch.down, branch.up, branch.gains[0]))
        return (rows + (F.embedding(input, up.t()) * gains) @ down.t().float()).to(dtype)


def _look_up(indices: torch.Tensor, table: Any, dtype: torch.dtype) -> torch.Tensor:
    if not isinstance(table, QuantizedTensor):
        return F.embedding(indices, table).to(dtype)
    table = table.to(dtype)
    if is_packed(table):
        return F.embedding(indices, table)
    return table.layout_cls.dequantize_embedding(table._qdata, table._params, indices).to(dtype)


def packed_layers(model: torch.nn.Module) -> dict[str, QuantizedLinear]:
    return quantized_modules(model, QuantizedLinear)
