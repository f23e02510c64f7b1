"""What the recurrent captioners share: their config and their sizes."""

from dataclasses import dataclass

from fairseq.dataclass import FairseqDataclass

from osct_plugin.options import option, with_defaults


@dataclass
class RecurrentConfig(FairseqDataclass):
    width: int = option(512, "width of the embeddings, the projected regions and the recurrent state")
    dropout: float = option(0.1, "dropout probability")


RECURRENT_SIZES = {
    "full": RecurrentConfig,
    "small": with_defaults(RecurrentConfig, "Small", width=192),
    "tiny": with_defaults(RecurrentConfig, "Tiny", width=32),
}
