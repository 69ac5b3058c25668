"""Normal draws by Marsaglia and Tsang's ziggurat method (2000), for use in rejection samplers.

A rejection loop does not vectorize, so there a table lookup is much faster than the quantile
function. The density is covered by layers of equal area, of which the lowest includes the tail.
"""

import math

import numpy as np

from ..compiler.jit import inline
from .elementary import exp, normal_quantile, to_unit_interval
from .streams import Generator, next_bits

_LAYER_COUNT = 256
_TAIL_START = 3.6541528853610088  # For 256 layers.
_DIGITS = 12  # The last digits differ between math libraries, but a seed's draws must not.
_TAIL_PROBABILITY = round(math.erfc(_TAIL_START / math.sqrt(2)) / 2, _DIGITS + 3)


def _compute_layers() -> tuple[np.ndarray, np.ndarray]:
    """Return each layer's half-width x, and the density exp(-x**2 / 2), from the bottom up."""
    height = round(math.exp(-_TAIL_START * _TAIL_START / 2), _DIGITS + 3)
    area = _TAIL_START * height + _TAIL_PROBABILITY * math.sqrt(2 * math.pi)
    widths, heights = [area / height, _TAIL_START], [0.0, height]
    while len(widths) < _LAYER_COUNT:
        heights.append(heights[-1] + area / widths[-1])
        widths.append(round(math.sqrt(-2 * math.log(heights[-1])), _DIGITS))
    return np.array([*widths, 0.0]), np.array([*heights, 1.0])


_WIDTHS, _HEIGHTS = _compute_layers()


@inline
def standard_normal(generator: Generator) -> tuple[Generator, float]:
    """Return the next state of the scalar `generator`, and a standard normal draw."""
    while True:
        generator, word = next_bits(generator)
        layer = np.uint8(word)  # `to_unit_interval` uses only the high bits of the word.
        z = (2 * to_unit_interval(word) - 1) * _WIDTHS[layer]
        if abs(z) < _WIDTHS[layer + 1]:
            return generator, z
        generator, word = next_bits(generator)
        u = to_unit_interval(word)
        if layer == 0:
            lower_tail = normal_quantile(max(u * _TAIL_PROBABILITY, 2.0**-53))
            return generator, lower_tail if z < 0 else -lower_tail
        if _HEIGHTS[layer] + u * (_HEIGHTS[layer + 1] - _HEIGHTS[layer]) < exp(-z * z / 2):
            return generator, z
