"""Self-critical reinforcement learning for image captioners, as a fairseq plugin.

This module loads no torch, so that the `osct` command starts at once. `register` is what fairseq loads.
"""

__version__ = "0.1.0"
