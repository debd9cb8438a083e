"""Writes an importance matrix with the gguf package."""

import gguf

CHUNK = 16


def write_gguf(path, measured):
    writer = gguf.GGUFWriter(path, "none")
    writer.add_array("imatrix.datasets", ["wiki.txt"])
    writer.add_uint32("imatrix.chunk_count", 7)
    writer.add_uint32("imatrix.chunk_size", CHUNK)
    for name, (sums, counts) in measured.items():
        writer.add_tensor(f"{name}.in_sum2", sums)
        writer.add_tensor(f"{name}.counts", counts)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
