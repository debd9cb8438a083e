"""Sources that are quantized already: how their tensors are found, decoded and repacked."""
