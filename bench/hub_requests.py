"""Requests and bytes that a job takes from a Hub on loopback, for each GB of its source."""

import shutil
import sys
from pathlib import Path

from huggingface_hub import snapshot_download
from jobs import MODEL as GRANITE
from peak_memory import measure
from support.cluster import Cluster
from support.commands import start, wait_until
from support.hub import MODEL, generate_as_published, hub_of
from tables import mebibytes, print_table

URL = f"hf://{MODEL}"
# These models would fit the usual spool, and a large one does not.
SHRINK = "from streamq.containers import spool; spool.LARGEST_SPOOL = 2**30"
STREAMQ = [sys.executable, "-c", f"{SHRINK}; from streamq.cli.main import main; main()"]
EXPERTS = {"layers": 12, "hidden": 512, "width": 256, "shard_size": 10**9}


def run(folder: Path) -> None:
    granite = snapshot_download(GRANITE, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    experts = generate_as_published(folder / "experts", **EXPERTS, num_experts_per_tok=8)
    rows = [
        *_rows("Granite", Path(granite), folder / "of-granite"),
        *_rows("256 small experts", experts, folder / "of-experts"),
    ]
    print_table(["Model", "Job", "Requests a GB", "GB fetched a GB", "Peak RSS"], rows)


def _rows(name: str, model: Path, folder: Path) -> list[list[str]]:
    size, rows = sum(file.stat().st_size for file in model.glob("*.safetensors")), []
    (output := folder / "outputs").mkdir(parents=True)
    with hub_of(model) as hub:
        env = hub.environment | {"HF_HOME": str(folder / "home")}

        def row(job: str, *arguments: object) -> None:
            hub.requests, hub.sent = [], 0
            usage = measure([*STREAMQ, "quantize", URL, *arguments, "--memory", "512MiB"], env)
            counts = f"{len(hub.requests) / size * 1e9:.1f}", f"{hub.sent / size:.2f}"
            rows.append([name, job, *counts, mebibytes(usage.peak_bytes)])
            shutil.rmtree(output)
            output.mkdir()

        search = ["--method", "search"]
        row("MLX", output / "mlx", *search)
        row("Q4_K_M", output / "model.gguf", "--recipe", "Q4_K_M", *search)
        killed = start("quantize", URL, output / "mlx", *search, env=env)
        wait_until(lambda: list(output.glob("mlx/.streamq-work/job-*/journal-*")), 600)
        killed.kill()
        killed.communicate()
        row("MLX, resumed", output / "mlx", *search)
        with Cluster(folder, env) as cluster:
            cluster.add_worker()
            cluster.add_worker()
            cluster.client.run(exec, SHRINK)
            row("MLX, two workers", output / "mlx", *search, "--scheduler", cluster.address)
    return rows
