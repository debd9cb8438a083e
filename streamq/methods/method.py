"""What every method provides."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from streamq.engine.conversion import Conversion
from streamq.engine.stage import Stage
from streamq.errors import InputError
from streamq.importance.imatrix import Imatrix
from streamq.models.weights import Model
from streamq.planning.decisions import Outline
from streamq.planning.options import Options
from streamq.planning.rounding import Rounding
from streamq.planning.settings import GPTQ, RTN, SEARCH, TUNE, Settings
from streamq.targets.target import Decision

if TYPE_CHECKING:
    from streamq.forward.texts.text import Text
    from streamq.importance.estimate import Estimate


class Inputs(NamedTuple):
    """The data of which settings hold only checksums. A plan without it serves only to compare."""

    imatrix: Imatrix | None = None
    text: "Text | None" = None  # For a method that runs one, unless a finished job is replanned.
    warnings: tuple[str, ...] = ()  # From reading the options.
    earlier: Mapping[str, str] = {}  # The identity of the job that the output holds.
    estimates: "dict[str, Estimate] | None" = None  # By origin, for jobs that share theirs.


class NoImportanceError(InputError):
    def __init__(self, model: Model, cause: str) -> None:
        super().__init__(
            f"--method {SEARCH} has no importance for {model.checkpoint.source.locate()}: "
            f"{cause}. Give --imatrix, or --method {RTN}."
        )
        self.cause = cause


class NeedsImportanceError(InputError):
    """A codec cannot do without it, and the job has none."""


class NothingToRoundError(InputError):
    """The method serves none of the job's tensors."""


class Method(ABC):
    """A way to choose codes. It holds no state: all that it decides is in its `Rounding`."""

    @abstractmethod
    def serves(self, decision: Decision) -> bool:
        """Whether it can round this tensor in this codec."""

    @abstractmethod
    def plan(self, outline: Outline, inputs: Inputs) -> Rounding:
        """From headers alone. It refuses what the method cannot do."""

    def stages(self, work: Conversion) -> list[Stage]:
        """What must run before pieces are encoded."""
        tables = work.plan.rounding.importance.tables
        return [tables] if isinstance(tables, Stage) else []

    def take_options(self, settings: Settings, given: Options) -> Settings:
        """Stores the options that are the method's own, and refuses those of other methods."""
        if (given.text, given.iters, given.tokens) != (None, None, None):
            raise InputError(
                f"--text and --tokens are for --method {GPTQ} and --method {TUNE}, and --iters is "
                "for tuning. Give one of those methods, or leave the options out. For other "
                "methods, `streamq calibrate` makes an --imatrix."
            )
        return without_tuning(settings)


def without_tuning(settings: Settings) -> Settings:
    """What recipes ask of tuning is stored with it, so it has no bearing on other jobs."""
    recipes = tuple(replace(r, iters=None, quantized_inputs=None) for r in settings.recipes)
    return replace(settings, recipes=recipes, tuning=None, calibration=None)
