"""`release`: several outputs from one read of the source, with their evidence, and their upload."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from streamq import notices
from streamq.api.release_run import Destination, ReleaseRun
from streamq.api.release_scores import Scoring
from streamq.containers.locations import Location
from streamq.engine.runners.resources import Resources
from streamq.errors import InputError, explained_os_errors
from streamq.planning.options import Options
from streamq.releases.folder import is_release, release_folder
from streamq.releases.item_options import refuse_idle_options
from streamq.releases.items import items_of
from streamq.results import Progress, ReleaseResult
from streamq.sizes import parse_size

if TYPE_CHECKING:
    from distributed import Client


def release(
    source: Location,
    output: Location,
    *,
    make: Location | Sequence[Location],
    name: str | None = None,
    base_model: str | None = None,
    no_eval: bool = False,
    eval_text: Location | Sequence[Location] | None = None,
    eval_tokens: int | None = None,
    upload: str | None = None,
    public: bool = False,
    disk: int | str | None = None,
    dry_run: bool = False,
    update: bool = False,
    restart: bool = False,
    method: str | None = None,
    imatrix: Location | None = None,
    text: Location | Sequence[Location] | None = None,
    iters: int | None = None,
    tokens: int | None = None,
    runtime: str | None = None,
    text_only: bool = False,
    group_size: int | None = None,
    shard_size: int | str | None = None,
    family: Location | None = None,
    pre_tokenizer: str | None = None,
    override_kv: str | Sequence[str] = (),
    kv_cache: str | None = None,
    replace_non_finite: bool = False,
    revision: str | None = None,
    strict: bool = False,
    memory: int | str | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    scheduler_file: Location | None = None,
    client: "Client | None" = None,
    progress: Progress | None = None,
) -> ReleaseResult:
    """Make the outputs that `make` lists in the folder `output`, continuing an earlier run."""
    resources = Resources(memory, workers, scheduler, scheduler_file, client, progress)
    common = Options(
        source,
        method=method,
        imatrix=imatrix,
        text=text,
        iters=iters,
        tokens=tokens,
        runtime=runtime,
        text_only=text_only,
        group_size=group_size,
        shard_size=shard_size,
        family=family,
        pre_tokenizer=pre_tokenizer,
        override_kv=override_kv,
        kv_cache=kv_cache,
        replace_non_finite=replace_non_finite,
        revision=revision,
        strict=strict,
    )
    for is_wrong, message in (
        (public and not upload, "--public is for --upload OWNER. Give that, or leave it out."),
        (
            disk is not None and not upload,
            "--disk removes files once the Hub has them. Give --upload OWNER.",
        ),
        (
            no_eval and (eval_text, eval_tokens) != (None, None),
            "--no-eval scores nothing. Leave out --eval-text and --eval-tokens, or it.",
        ),
    ):
        if is_wrong:
            raise InputError(message)
    items = items_of(make)
    refuse_idle_options(common, items)
    scoring = None if no_eval else Scoring(eval_text, eval_tokens, family, resources)
    hub = Destination(upload, public, None if disk is None else parse_size(disk, "--disk"))
    folder = release_folder(output)
    with explained_os_errors(folder.locate(), lambda: is_release(folder)), notices.told_once():
        run = ReleaseRun(folder, common, resources, scoring, hub, update, restart)
        run.survey(items, name, base_model, dry_run)
        return run.planned() if dry_run else run.make()
