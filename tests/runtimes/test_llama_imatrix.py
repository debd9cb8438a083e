"""Files that llama-imatrix itself wrote, from a tiny MoE of random weights."""

import shutil
import subprocess

import gguf
import numpy as np
import pytest
from support.tokenizer_files import TEXTS, write_byte_bpe
from support.tokenizer_keys import metadata_of

from streamq.containers.gguf_file import lay_out
from streamq.containers.gguf_values import f32, string, u32
from streamq.importance.imatrix import read_imatrix

pytestmark = pytest.mark.skipif(not shutil.which("llama-imatrix"), reason="needs llama.cpp")

WIDTH, INNER, EXPERTS = 64, 32, 64


def write_model(folder):
    counts = {
        "block_count": 1,
        "context_length": 64,
        "embedding_length": WIDTH,
        "feed_forward_length": INNER,
        "attention.head_count": 2,
        "expert_count": EXPERTS,
        "expert_used_count": 1,
    }
    metadata = {
        "general.architecture": string("llama"),
        "llama.attention.layer_norm_rms_epsilon": f32(1e-5),
        **{f"llama.{key}": u32(count) for key, count in counts.items()},
        **metadata_of(write_byte_bpe(folder / "tokenizer"))[0],
    }
    shapes = {
        "token_embd": (512, WIDTH),
        **dict.fromkeys(["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"], (WIDTH,)),
        **{f"blk.0.attn_{part}": (WIDTH, WIDTH) for part in ("q", "k", "v", "output")},
        "blk.0.ffn_gate_inp": (EXPERTS, WIDTH),
        "blk.0.ffn_gate_exps": (EXPERTS, INNER, WIDTH),
        "blk.0.ffn_up_exps": (EXPERTS, INNER, WIDTH),
        "blk.0.ffn_down_exps": (EXPERTS, WIDTH, INNER),
    }
    header, tensors, size = lay_out(metadata, [(f"{n}.weight", 0, s) for n, s in shapes.items()])
    weights = np.random.default_rng(0).normal(0, 0.2, (size - len(header)) // 4)
    (folder / "model.gguf").write_bytes(header + weights.astype(np.float32).tobytes())
    return {
        tensor.name: (EXPERTS if len(tensor.shape) == 3 else 1, tensor.shape[-1])
        for tensor in tensors
        if len(tensor.shape) > 1
    }


def test_both_formats_of_one_run_read_alike(tmp_path):
    shapes = write_model(tmp_path)
    (tmp_path / "text.txt").write_text(" ".join(TEXTS.values()))
    for kind in ("gguf", "dat"):
        command = "llama-imatrix -m model.gguf -f text.txt -c 32 -b 32 -t 1 --chunks 3 --no-ppl"
        command += f" --output-format {kind} -o imatrix.{kind}"
        subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True, timeout=120)
    new, old = read_imatrix(tmp_path / "imatrix.gguf"), read_imatrix(tmp_path / "imatrix.dat")
    assert (new.datasets, new.chunk_count) == (old.datasets, old.chunk_count) == (("text.txt",), 3)
    assert new.checksum == old.checksum
    assert set(new.entries) == set(old.entries) == shapes.keys() - {"token_embd.weight"}
    neutral, also = (
        {name: each.unseen(name, *shapes[name]) for name in each.entries} for each in (new, old)
    )
    assert neutral == also

    name = "blk.0.ffn_down_exps.weight"
    stored = {t.name: t.data for t in gguf.GGUFReader(tmp_path / "imatrix.gguf").tensors}
    sums, counts = stored[f"{name}.in_sum2"], stored[f"{name}.counts"]
    assert np.flatnonzero(neutral[name]).tolist() == np.flatnonzero(counts == 0).tolist() != []
    expected = np.divide(sums, counts, out=np.ones_like(sums), where=counts > 0)
    np.testing.assert_allclose(old.importance(name, EXPERTS, INNER), expected, rtol=2e-7)
