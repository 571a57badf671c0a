"""Replacing a saved model so that its directory holds a complete model after a crash at any step.

A model is several files, and no file system replaces several files atomically. So a save writes
them under pending names, commits by renaming `model.json`, and then renames the other files.
`model.json` records the `save_id` of the pending names, and a reader prefers a pending file.
"""

import re
import uuid
from typing import Any

from beam_epca.io.filesystem import FileSystem, join_path
from beam_epca.io.model_files import METADATA_FILE, MODEL_FILES, get_pending_name, write_model_files
from beam_epca.projections.alignment import Alignment
from beam_epca.projections.base import Projection


def replace_model(
    file_system: FileSystem,
    directory: str,
    summary: dict[str, Any],
    projection: Projection,
    alignment: Alignment | None,
) -> None:
    """Write a model to `directory`, replacing any model there. See `write_model_files`."""
    save_id = uuid.uuid4().hex
    pending_paths = {
        name: join_path(directory, get_pending_name(save_id, name)) for name in MODEL_FILES
    }
    file_system.create_directory(directory)
    write_model_files(
        file_system, pending_paths, summary | {"save_id": save_id}, projection, alignment
    )

    pending_metadata_path = pending_paths.pop(METADATA_FILE)
    file_system.sync_files([*pending_paths.values(), directory])
    file_system.commit_file(pending_metadata_path, join_path(directory, METADATA_FILE))
    for name, pending_path in pending_paths.items():
        file_system.move_files({pending_path: join_path(directory, name)})

    # Any remaining pending files are from previous saves that crashed.
    candidates = file_system.list_files(directory, get_pending_name("*", "*"))
    file_system.delete_files(
        file.path for name, file in candidates.items() if _is_pending_name(name)
    )


def _is_pending_name(name: str) -> bool:
    save_id = re.search(r"[0-9a-f]{32}", name)
    if save_id is None:
        return False
    return any(name == get_pending_name(save_id[0], final_name) for final_name in MODEL_FILES)
