"""Where a recorded extractor is loaded from: one commit on the hub, or a folder."""

import os
import re
from pathlib import Path
from typing import Any

from osct_plugin.errors import require

OF_FOLDER = "weights-"
"""Begins the revision of a folder, which is a digest of its weights."""

Identity = dict[str, Any]


def place_of(name: str) -> Identity:
    """What an identity records of its model's name, so that a folder is found from any other."""
    is_relative = Path(name).is_dir() and not Path(name).is_absolute()
    return {"name": name, "folder": str(Path(name).resolve())} if is_relative else {"name": name}


def located(identity: Identity, beside: Path = Path()) -> Identity:
    """With a name that leads to its folder from here. `beside` is where the identity is stored."""
    if "folder" not in identity:
        return identity
    folder = beside / Path(identity["folder"]).expanduser()
    return moved(identity, str(folder.resolve())) if folder.is_dir() else identity


def moved(identity: Identity, name: str | None) -> Identity:
    """With the new place that the user has given, if any."""
    if not name:
        return identity
    return {key: value for key, value in identity.items() if key != "folder"} | {"name": name}


def for_sharing(identity: Identity, beside: Path) -> Identity:
    """A folder is named by its shortest path, from the export or from the user's home."""
    if not is_folder(identity):
        return identity
    folder = Path(identity["name"]).resolve()
    paths = [Path(os.path.relpath(folder, beside))] if folder.is_dir() else [Path(folder.name)]
    if folder.is_relative_to(Path.home()):
        paths.append("~" / folder.relative_to(Path.home()))
    return identity | {"name": folder.name, "folder": str(min(paths, key=lambda path: len(path.parts)))}


def is_folder(identity: Identity) -> bool:
    """Before format 3, a hub model's vision tower, such as SigLIP's, was known by its digest too."""
    name = identity["name"]
    is_on_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not (
        identity.get("folder") or identity.get("captioner") or Path(name).is_dir()
    )
    return is_digest(identity.get("revision")) and not is_on_hub


def is_digest(revision: str | None) -> bool:
    return (revision or "").startswith(OF_FOLDER)


def commit_to_load(name: str, revision: str | None) -> str | None:
    """The hub's commit of a recorded revision. A folder that is gone is never looked for on the hub."""
    if Path(name).is_dir():
        return None
    require(
        not is_digest(revision),
        f"The model was made with the folder {name}, which is not there. "
        "Put it back, or give `osct caption` or `osct export` its new place as --extractor.",
    )
    return revision
