"""Matrix products in 8 bits on a CPU, through torch's oneDNN kernels.

Each token is scaled alone, and integers are summed without rounding, so no token's result depends on another's.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
from scipy.linalg import hadamard
from torch import Tensor, nn

# A few huge coordinates would leave the others no digits, so inputs and weights are both rotated in blocks this wide.
# On SmolLM2, half this width adds a twentieth to the error of the latents.
ROTATION_WIDTH = 64
# Inputs are coded as unsigned bytes, in which this code stands for zero.
ZERO_POINT = 128
# A token's largest input is this many steps from zero. One step less than 127 leaves room for the step's own rounding.
INPUT_LIMIT = 126
# Without VNNI, the products of two neighbouring weights are summed in 16 bits. That cannot overflow if neither weight,
# nor their sum, is beyond this limit before rounding. Every CPU gets these same weights, and so the same answers.
WEIGHT_LIMIT = 127
# oneDNN keeps about 300 KB of code for each shape that it meets, up to a thousand shapes. Rows are therefore padded to
# a multiple of this number, or of a smaller one if they are few. All three sizes are rough choices.
ROWS_MULTIPLE = 32
FEW_ROWS = 128
FEW_ROWS_MULTIPLE = 4
# Inputs and weights are coded about this many values at a time. That keeps the work in the CPU's cache, and its
# copies too small for the allocator to fetch fresh pages for each. It is a rough choice.
VALUES_AT_ONCE = 2**18
# Adding this to a small float32 rounds it to a whole number, which then stands in its lowest bits. Taking those bits
# is three times as quick as torch's cast from floats to bytes.
_ROUNDER = 2**23
# This floor keeps a row of zeros from being divided by zero.
_TINY = 1e-12


def can_run(device: torch.device) -> bool:
    """Return whether the device is a CPU for which torch has int8 kernels."""
    has_kernels = torch.cpu.get_capabilities().get("avx2") and hasattr(torch.ops.onednn, "qlinear_prepack")
    return device.type == "cpu" and bool(has_kernels)


def saves_time(device: torch.device) -> bool:
    """Return whether int8 is known to be quicker on the device. On a CPU with AMX, that has not been measured."""
    return can_run(device) and not torch.cpu.get_capabilities().get("amx_bf16")


class CodedInputs(NamedTuple):
    """The inputs of a product, rotated and rounded to bytes."""

    codes: Tensor
    """The codes are [tokens and padding, width]."""
    steps: Tensor
    """A step [tokens, 1] is the value of one unit of its token's codes."""


def code(inputs: Tensor) -> CodedInputs:
    """Rotate and round inputs [..., width]."""
    rows = inputs.reshape(-1, inputs.shape[-1])
    tokens, width = rows.shape
    multiple = FEW_ROWS_MULTIPLE if tokens <= FEW_ROWS else ROWS_MULTIPLE
    codes = torch.empty(tokens + -tokens % multiple, width, dtype=torch.uint8)
    # Steps are in the inputs' dtype, since a product of two dtypes would copy the outputs twice.
    steps = rows.new_empty(tokens, 1)
    for part in _parts(tokens, width):
        rotated = _rotated(rows[part]).float()
        steps[part] = _largest_size(rotated).div_(INPUT_LIMIT).clamp_min_(torch.finfo(steps.dtype).tiny)
        rotated.div_(steps[part].float()).add_(_ROUNDER + ZERO_POINT)
        codes[part] = rotated.view(torch.int32)  # this keeps the lowest byte
    return CodedInputs(codes, steps)


class Int8Weight:
    """A weight matrix [outputs, inputs], rotated and rounded to bytes, with a scale for each output.

    A `precise` weight has a second matrix of bytes, for what rounding took from the first. It takes twice the time.
    """

    def __init__(self, weight: Tensor, precise: bool = False) -> None:
        self.terms = 2 if precise else 1
        outputs, inputs = weight.shape
        codes = torch.empty(self.terms, outputs, inputs, dtype=torch.int8)
        scales = torch.empty(self.terms, outputs, 1)
        for rows in _parts(outputs, inputs):
            left = _rotated(weight.detach()[rows].float()).div_(_rotation_width(inputs))
            for term in range(self.terms):
                scales[term, rows] = step = _largest_size_with_pairs(left) / WEIGHT_LIMIT
                codes[term, rows] = rounded = (left / step).round_()
                left.addcmul_(rounded, step, value=-1)
        self.scales = scales.flatten()
        self._pack(codes.flatten(0, 1))

    def _pack(self, codes: Tensor) -> None:
        self._packed = torch.ops.onednn.qlinear_prepack(codes, None)
        self._zero_points = torch.zeros(len(codes), dtype=torch.long)
        # As a bias, this takes the inputs' zero point out of the product. Some kernels would work it out at every call.
        self._offsets = -ZERO_POINT * self.scales * codes.sum(1, dtype=torch.int32)

    @property
    def codes(self) -> Tensor:
        """The bytes [terms * outputs, inputs] are unpacked for whoever asks."""
        return self._packed.to_dense().T.contiguous()

    def __getstate__(self) -> dict[str, Any]:
        return {"terms": self.terms, "scales": self.scales, "codes": self.codes}  # the packed layout suits one CPU

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.terms = state["terms"]
        self.scales = state["scales"]
        self._pack(state["codes"])

    def product(self, codes: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the product [rows, terms * outputs] with codes [rows, inputs], in units of each row's step."""
        # The kernel takes one scale for all inputs, so it gets 1, and the caller applies each token's step.
        coded_inputs = codes, 1.0, 0
        weights = self._packed, self.scales, self._zero_points, self._offsets
        unscaled_output = 1.0, 0, dtype
        no_activation: tuple[Any, ...] = "none", [], ""
        return torch.ops.onednn.qlinear_pointwise(*coded_inputs, *weights, *unscaled_output, *no_activation)

    def __call__(self, inputs: CodedInputs, dtype: torch.dtype) -> Tensor:
        """Return the product [tokens, outputs] of the inputs with this weight."""
        outputs = self.product(inputs.codes, dtype)[: len(inputs.steps)]
        if self.terms == 2:
            outputs = torch.add(*outputs.chunk(2, 1))
        return outputs.mul_(inputs.steps)


class SharedCoder:
    """A coder remembers its last input, so that the layers which read one tensor, such as q, k and v, code it once."""

    def __init__(self) -> None:
        self._last: tuple[Tensor, int, CodedInputs] | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()  # the last input derives from a user's text

    def __call__(self, inputs: Tensor) -> CodedInputs:
        if inputs.is_inference():  # such a tensor does not count its changes
            return code(inputs)
        last = self._last
        if last is None or last[0] is not inputs or last[1] != inputs._version:
            last = self._last = inputs, inputs._version, code(inputs)
        return last[2]


class Int8Linear(nn.Module):
    """This linear layer has int8 weights, and codes each token's input as it runs."""

    def __init__(self, linear: nn.Linear, coder: SharedCoder, precise: bool = False) -> None:
        super().__init__()
        self.in_features = linear.in_features
        self.out_features = linear.out_features
        self.bias = linear.bias
        self.coder = coder
        self.coded_weight = Int8Weight(linear.weight, precise)
        # The packed weights are opaque, so these stand for them in a fingerprint.
        self.scales = nn.Buffer(self.coded_weight.scales)

    def forward(self, inputs: Tensor) -> Tensor:
        if torch.is_grad_enabled() and inputs.requires_grad:
            raise ValueError("An LM in int8 cannot be trained through. Train in another dtype, then load in int8.")
        with torch._C.DisableTorchFunction():  # a route's override of torch's functions would slow each small step
            outputs = self.coded_weight(self.coder(inputs), inputs.dtype).view(*inputs.shape[:-1], -1)
            return outputs if self.bias is None else outputs.add_(self.bias)


def _parts(rows: int, width: int) -> list[slice]:
    """Divide the rows of a matrix into the parts that are coded at once."""
    size = max(1, VALUES_AT_ONCE // width)
    return [slice(start, min(start + size, rows)) for start in range(0, rows, size)]


def _rotation_width(width: int) -> int:
    """Return the width of the rotation's blocks, which a Hadamard matrix needs to be a power of two."""
    largest_power_of_two_factor = width & -width
    return min(ROTATION_WIDTH, largest_power_of_two_factor)


@cache
def _rotation(width: int, dtype: torch.dtype) -> Tensor:
    return torch.from_numpy(hadamard(width)).to(dtype)


def _rotated(values: Tensor) -> Tensor:
    """Return values [..., width] as new rows [rows, width], with each block of a row times a Hadamard matrix."""
    width = _rotation_width(values.shape[-1])
    return (values.reshape(-1, width) @ _rotation(width, values.dtype)).view(-1, values.shape[-1])


def _largest_size(rows: Tensor) -> Tensor:
    """Return each row's largest absolute value [rows, 1]. Unlike `abs`, two reductions make no copy of the rows."""
    return torch.maximum(rows.amax(1, keepdim=True), rows.amin(1, keepdim=True).neg_()).clamp_min_(_TINY)


def _largest_size_with_pairs(rows: Tensor) -> Tensor:
    """Return the largest absolute value [rows, 1] of each row's weights, and of the sums of its neighbouring pairs."""
    pair_sums = rows[:, :-1:2] + rows[:, 1::2]
    return torch.maximum(_largest_size(rows), _largest_size(pair_sums)) if pair_sums.numel() else _largest_size(rows)
