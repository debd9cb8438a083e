"""The store that an output's name asks for."""

from streamq.containers.folder import Folder
from streamq.containers.locations import Location, output_at
from streamq.containers.remote_folder import RemoteFolder
from streamq.engine.stores.finished import store_kind
from streamq.engine.stores.store import Store
from streamq.engine.work import Work
from streamq.errors import InputError


def writable_folder(location: Location) -> Folder:
    folder = output_at(location)
    name = folder.locate()
    if isinstance(folder, RemoteFolder):
        if folder.is_http or folder.protocol == "hf":
            raise InputError(f"{name} can only be read. Write to a folder or an object store.")
        if not name.lower().endswith(".zarr"):
            raise InputError(
                f"{name}: an output at a URL must be a zarr store. End its name in .zarr; "
                "`streamq export` then writes the runtime's files to a disk."
            )
    elif name.lower().endswith(".safetensors"):
        raise InputError(
            f"{name}: the output is a folder, for the weights and their manifest. "
            "Name it without the extension."
        )
    return folder


def new_store(folder: Folder, work: Work) -> Store:
    if folder.is_named_as_file and work.settings.to != "gguf":
        raise InputError(
            f"{folder.locate()} is the name of a GGUF file, but the target is {work.settings.to}. "
            "Name a folder, or quantize with --to gguf."
        )
    weight_files = [file.name for file in work.weight_files]
    kind = store_kind(folder, weight_files)
    return kind(folder, work.layout, work.settings, weight_files, work.file_names)
