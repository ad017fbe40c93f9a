"""For every process of the suite. Collecting garbage is a third of the time that importing torch takes."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
