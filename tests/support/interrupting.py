"""Leaves a job unfinished, from inside the test's own process."""

import pytest

import streamq
from streamq.containers.locations import output_at
from streamq.engine import tasks
from streamq.engine.audit.inspection import job_status


def interrupt(source, output, share=0.5, **options):
    """Returns the number of pieces that were journaled."""

    def stop(stage, done, total):
        if stage == "writing" and done >= share * total:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(tasks, "MOST_PIECES_IN_TASK", 4)
        streamq.quantize(source, output, progress=stop, **{"workers": 1, **options})
    status = job_status(output_at(output))
    assert status.state == "interrupted"
    assert 0 < status.pieces_done < status.pieces
    return status.pieces_done


def pieces_done(output):
    try:
        status = job_status(output_at(output))
    except streamq.InputError:
        return 0
    return status.pieces_done if status.state != "finished" else 0
