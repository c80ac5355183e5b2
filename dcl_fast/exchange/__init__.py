"""The exchange: from users' models or buffers down to the native kernel."""

import torch  # noqa: F401  (first, so that the core finds torch's OpenMP runtime loaded)
