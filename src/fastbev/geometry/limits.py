"""The largest rigs and grids. The counts are those of fastbev.h."""

MAX_CAMERAS = 64
MAX_SIDE = 32768
MAX_HEIGHTS = 1024
MAX_CELLS = 67108864

# Of any length, pixel coordinate or coefficient. Products of such numbers cannot overflow.
MAX_MAGNITUDE = 1e9
