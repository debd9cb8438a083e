from streamq.checkpoints.checkpoint import read_checkpoint
from streamq.checkpoints.source import find_source
from streamq.engine.runners.threads import ThreadRunner
from streamq.engine.stage import KeptWorkspace, Workspace
from streamq.engine.state.job_record import WORK
from streamq.engine.state.lock import locked
from streamq.families.recognition import recognize
from streamq.importance.estimate import Estimate
from streamq.importance.imatrix_names import ImatrixNames

ESTIMATE = f"{WORK}/estimate"


def recognized(folder):
    return recognize(read_checkpoint(find_source(folder)), None)


def estimated_names(model):
    return Estimate(model, ImatrixNames(model)).entries


def estimated(model, folder=None, threads=1, progress=None):
    estimate, checkpoint = Estimate(model, ImatrixNames(model)), model.checkpoint
    place = ThreadRunner(threads, progress), checkpoint.source.folder, checkpoint.weight_files
    if folder is None:
        estimate.run(Workspace(*place))
    else:
        with locked(folder) as fence:
            estimate.run(KeptWorkspace(*place, fence=fence, subfolder=ESTIMATE))
    return estimate
