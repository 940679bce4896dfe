"""Sharing prepared weights between frozen programs.

Each shape or graph break gives a program, and most of them prepare a weight in the same way.
Weights are matched by content, so one that changed between two compilations is never confused.
"""

import hashlib
import weakref
from dataclasses import replace

import numpy as np

from opweld.dtypes import Array
from opweld.runtime.image import Image
from opweld.runtime.system import pages

# By SHA-256. Only programs keep them alive, and each has its own memory, to be freed on its own.
IN_USE = weakref.WeakValueDictionary[bytes, Array]()


def with_shared_weights(image: Image) -> Image:
    return replace(image, weights=list(map(_shared, image.weights)))


def _shared(weight: Array) -> Array:
    content = weight.reshape(-1).view(np.uint8)
    key = hashlib.sha256(content.data).digest()
    if (found := IN_USE.get(key)) is None:
        found = pages.allocate("the model", content.size)
        found[...] = content
        IN_USE[key] = found
    return found
