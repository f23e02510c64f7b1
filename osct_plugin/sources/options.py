"""The options with which every command reads a caption file."""

from dataclasses import dataclass
from typing import Annotated

from osct_plugin.options import Flag, Options
from osct_plugin.sources.captions.record import Columns


def _column(holds: str) -> Flag:
    return Flag(
        f"the column or JSON field with the {holds}, if its name is unusual", "NAME", group="captions"
    )


LANGUAGE = Flag(
    "such as de or zh: how text is split into the words that scores count", "CODE", group="captions"
)
HYPOTHESIS_COLUMN = _column("system's texts")


@dataclass(frozen=True, kw_only=True)
class CaptionOptions(Options):
    image_column: Annotated[str | None, _column("ids or file names")] = None
    text_column: Annotated[str | None, _column("captions")] = None
    split_column: Annotated[str | None, _column("splits")] = None
    encoding: Annotated[
        str | None, Flag("of the captions, such as cp1250 (default: detected)", "NAME", group="captions")
    ] = None
    sheet: Annotated[
        str | None, Flag("the spreadsheet's sheet, if several have captions", "NAME", group="captions")
    ] = None
    sidecars: Annotated[
        str | None,
        Flag(
            "whether the text file beside a photo is one text, or has one a line (default: by its layout)",
            choices=("whole", "lines"),
            group="captions",
        ),
    ] = None

    @property
    def columns(self) -> Columns:
        return Columns(
            self.image_column,
            self.text_column,
            self.split_column,
            encoding=self.encoding,
            sheet=self.sheet,
            sidecars=self.sidecars,
        )
