"""The store that an output's name asks for."""

from streamq.containers.folder import Folder
from streamq.containers.locations import Location, folder_at
from streamq.containers.remote_folder import RemoteFolder
from streamq.engine.stores.finished import store_kind
from streamq.engine.stores.store import Store
from streamq.engine.work import Work
from streamq.errors import InputError


def writable_folder(location: Location) -> Folder:
    folder = folder_at(location)
    name = folder.locate()
    if isinstance(folder, RemoteFolder):
        if folder.is_http or folder.protocol == "hf":
            raise InputError(f"{name} can only be read. Write to a folder or an object store.")
        if not name.lower().endswith(".zarr"):
            raise InputError(
                f"{name}: an output at a URL must be a zarr store. End its name in .zarr; "
                "`streamq export` then writes the runtime's files to a disk."
            )
    elif name.lower().endswith((".safetensors", ".gguf")):
        raise InputError(
            f"{name}: the output is a folder, for the weights and their manifest. "
            "Name it without the extension."
        )
    return folder


def new_store(folder: Folder, work: Work) -> Store:
    weight_files = [file.name for file in work.weight_files]
    kind = store_kind(folder, weight_files)
    return kind(folder, work.layout, work.settings, weight_files, work.file_names)
