"""Reads the normalisation layers."""

import functools
import math

import numpy as np
from torch import Tensor

from widelimit._networks import layers
from widelimit._support.checks import Array
from widelimit._torch.reading.ownership import parameters_in
from widelimit._torch.reading.replica import Replica, Unsupported, require
from widelimit._torch.reading.steps import TracedStep, View, ending_in, vectors
from widelimit._torch.reading.tracing import TracedCall
from widelimit._torch.running.precision import rms_norm_eps


def batch_norm(replica: Replica, call: TracedCall, view: View) -> View:
    mean, variance, gain, shift, training, _, eps = call.bind(
        running_mean=None,
        running_var=None,
        weight=None,
        bias=None,
        training=False,
        momentum=0.1,
        eps=1e-5,
    )
    if training:
        raise Unsupported(
            "it uses the statistics of the batch, which tie the inputs together. Call "
            "module.eval() first to use its running statistics."
        )
    require(not mean.any() and _is_constant(variance), "fresh running statistics")
    step = vectors(view, [1], call.where).step
    step = step.scaled(1 / math.sqrt(float(variance[0]) + eps), call.where)
    return view.through(_gain_and_shift(replica, step, gain, shift, call.where))


def layer_norm(replica: Replica, call: TracedCall, view: View) -> View:
    """Also GroupNorm with one group, and RMSNorm."""
    shift = None
    if call.name == "rms_norm":
        shape, gain, eps = call.bind(normalized_shape=(), weight=None, eps=None)
    elif call.name == "layer_norm":
        shape, gain, shift, eps = call.bind(normalized_shape=(), weight=None, bias=None, eps=1e-5)
    else:
        groups, gain, shift, eps = call.bind(num_groups=1, weight=None, bias=None, eps=1e-5)
        require(groups == 1, "num_groups=1")
        shape = view.index.shape[1:]
        vectors(view, [1], call.where)  # Its gains lie along that axis.
    axes, step, over = range(-len(shape), 0), view.step, "channels"
    if view.index.ndim > 2 and math.prod(shape) == math.prod(step.shape) > step.shape[-1]:
        inputs = ending_in(view.coordinates()[0], axes)
        require(not np.ptp(inputs, axis=-1).any(), "one input at a time")
        over = "channels_and_space"
    else:
        step = vectors(view, axes, call.where).step
    note, exact = "", None
    if call.name == "rms_norm":
        note = f"{call.where} is a LayerNorm, which has the same limit."
        if eps is None:
            eps = rms_norm_eps(replica.precision.nominal_type(call.args[0]))
        exact = functools.partial(_rms_norm, over, eps)
    step = step.then(layers.LayerNorm(over=over, eps=eps), call.where, note=note, exact=exact)
    return view.through(_gain_and_shift(replica, step, gain, shift, call.where))


def _rms_norm(over: str, eps: float, values: Array) -> Array:
    axes = (-1,) if over == "channels" else tuple(range(2, values.ndim))
    return values / np.sqrt(np.square(values).mean(axis=axes, keepdims=True) + eps)


def _gain_and_shift(
    replica: Replica, step: TracedStep, gain: Tensor, shift: Tensor, where: str
) -> TracedStep:
    plain = (gain is None or _is_constant(gain)) and (shift is None or not shift.any())
    require(plain, "gains that are all equal and shifts of 0, as at initialisation")
    factor = 1.0 if gain is None else float(gain.detach().flatten()[0])
    found = [None if each is None else parameters_in(replica, each) for each in (gain, shift)]
    gains, shifts = (each if each and each.trainable else None for each in found)
    if not gains and not shifts:
        return step.scaled(factor, where)
    for each in filter(None, (gains, shifts)):
        free = each.values.size == step.shape[-1] and each.factor == 1
        require(free, "one trainable gain and shift for each channel, or none")
    return step.channelwise(layers.Scale(factor), where, weights=gains, biases=shifts)


def _is_constant(tensor: Tensor) -> bool:
    return bool(tensor.min() == tensor.max())
