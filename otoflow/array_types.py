"""Array type aliases that several layers share."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating]
Features = NDArray[np.float32]
