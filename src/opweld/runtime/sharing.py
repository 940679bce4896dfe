"""Model variants mostly prepare the same weights, and a process needs each in memory only once."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from opweld.dtypes import Array
from opweld.runtime.image import Image
from opweld.runtime.system import pages

_SAMPLE = 256  # bytes


def sharing_weights(image: Image, loaded: Iterable[Array]) -> Image:
    """Where a mapped weight equals one that is `loaded`, that one is used instead."""
    if not any(map(pages.mapping_of, image.weights)):
        return image
    alike = defaultdict[object, list[Array]](list)
    for weight in (others := list(filter(pages.mapping_of, loaded))):
        alike[_sample(weight)].append(weight)
    weights = [
        next((other for other in alike[_sample(x)] if pages.are_equal(x, other)), x)
        for x in image.weights
    ]
    pages.let_go([*image.weights, *others])
    return replace(image, weights=weights)


def _sample(weight: Array) -> object:
    return weight.size, weight[:_SAMPLE].tobytes(), weight[-_SAMPLE:].tobytes()
