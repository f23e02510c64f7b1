"""A checkpoint on its own: captioning with it, and exporting it."""

from osct_plugin.compat import import_fairseq_quietly

import_fairseq_quietly()
