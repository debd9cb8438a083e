"""Scores a release's outputs against one pass of the source."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from streamq import defaults
from streamq.api import quality
from streamq.checkpoints.source import Source
from streamq.containers.checksums import checksum, combined_checksum
from streamq.containers.locations import Location
from streamq.engine.runners.resources import Resources
from streamq.errors import InputError
from streamq.extras import require_quality
from streamq.forward.texts.text import Text, Texts
from streamq.releases.folder import Entry, ReleaseFolder, Score, ScoredText
from streamq.releases.pages import score_of, weights_checksum

NOT_ASKED = "The release was made with --no-eval."
_NO_TORCH = "Scoring needs torch and transformers, which were not installed."
_REFUSED = "streamq could not run this model on the machine that made the release."
_UNREAD = "streamq cannot read it back to score it."


@dataclass(frozen=True)
class Scoring:
    text: Texts | None
    tokens: int | None
    family: Location | None
    resources: Resources

    def obstacle(self) -> InputError | None:
        """What keeps this machine from scoring. A text that cannot be used is refused."""
        try:
            require_quality()
        except InputError as error:
            return error
        quality.check_sample(*self._sample)
        self._checksum()
        return None

    @cached_property
    def _sample(self) -> tuple[Text, int]:
        return quality.text_to_evaluate_on(self.text, self.tokens)

    def _checksum(self) -> str:
        text, count = self._sample
        return combined_checksum([text.checksum, str(count)])

    def is_due(self, release: ReleaseFolder, entries: Sequence[Entry]) -> bool:
        """A score holds as long as the weights do, even if a new template gives other tokens."""
        if self.obstacle():
            return False
        is_same = release.record.text and release.record.text.checksum == self._checksum()
        return not (is_same and all(score_of(e, release.finished(e)) for e in entries))

    def score(
        self,
        release: ReleaseFolder,
        entries: Sequence[Entry],
        source: Source,
        location: Callable[[Entry], Location],
    ) -> Iterator[str]:
        """It yields warnings. Each score is saved at once, so a run that is killed loses one."""
        record, own = release.record, self.resources
        record.unscored = None
        if obstacle := self.obstacle():
            record.unscored = _NO_TORCH
            yield f"Nothing was scored. {obstacle}"
        if not entries:
            return
        text, count = self._sample
        try:
            job = quality.prepare_pass(
                source, text, count, defaults.CONTEXT, self.family, None, own.memory, own.workers
            )
            reference = quality.reference_of(job, own.progress)
        except InputError as error:
            record.unscored = _REFUSED
            yield f"New outputs were not scored. {error}"
            return
        yield from job.sequences.warnings
        ids = job.sequences.tokens
        scored = ScoredText(text.name, self._checksum(), ids.size, checksum(ids.tobytes()))
        if record.text != scored:  # Scores on other tokens would not compare with the new ones.
            record.text = scored
            for entry in record.outputs:
                entry.score = None
        for entry in entries:
            if score_of(entry, finished := release.finished(entry)):
                continue
            weights = weights_checksum(finished)
            del finished
            try:
                found = quality.quality_of(reference, location(entry), f"scoring {entry.label}")
            except InputError as error:
                entry.score = Score(weights, notes=[_UNREAD])
                yield f"{entry.label} was not scored, so try it before you publish it. {error}"
            else:
                if scores := found.scores:
                    figures = scores.kl_divergence, scores.kl_standard_error, scores.top1_agreement
                    entry.score = Score(weights, *figures, found.notes)
                else:
                    entry.score = Score(weights, notes=found.notes)
            release.save()
