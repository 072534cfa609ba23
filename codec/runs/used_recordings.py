"""The recordings that a run has used, and the side of the validation split that each was on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from codec import files
from codec.config.run import DataConfig
from codec.data import corpus, split
from codec.data.corpus import Recording
from codec.data.sources import arrays
from codec.errors import CodecError
from codec.runs.folder import RECORDINGS, Run


@dataclass(frozen=True)
class EarlierData:
    """What a run's latest steps were taken on."""

    run: Run
    settings: DataConfig
    rows: list[dict[str, Any]]
    """Each has `identity`, `name` and `held_out`, and a segment has `whole`, the identity of what it was cut from.

    A held-out recording that has gone stays, with `gone`.
    """

    @staticmethod
    def of(run: Run, settings: DataConfig) -> "EarlierData":
        return EarlierData(run, settings, files.read_rows(run / RECORDINGS, ["identity", "name", "held_out"]))

    def settled(self, settings: DataConfig) -> set[str]:
        """The `whole_identity` of each recording whose side these settings leave as it was."""
        if (settings.valid, settings.valid_share) != (self.settings.valid, self.settings.valid_share):
            return set()
        return {row.get("whole", row["identity"]) for row in self.rows}

    def held_out(self, recordings: Sequence[Recording], share: float, key: split.Key) -> list[bool]:
        """Whether each recording is held out, given the `share` that the command asks for.

        Every recording keeps its side. A larger share only adds to validation, and a smaller one only to training.
        """
        if not self.rows and not self.run.is_marked():
            return split.held_out_by_name(recordings, share)
        earlier_share = 0 if self.settings.valid else self.settings.valid_share
        staying = self.rows
        if share > earlier_share:
            staying = [row for row in self.rows if row["held_out"]]
        elif share < earlier_share:
            staying = [row for row in self.rows if not row["held_out"]]
        by_identity: dict[str, bool] = {}
        for row in staying:
            # After --valid, a recording may have segments on both sides. What was validated on stays out of training.
            whole = row.get("whole", row["identity"])
            by_identity[whole] = by_identity.get(whole, False) or row["held_out"]
        by_name = {row["name"]: row["held_out"] for row in staying}
        # A file that was tagged or encoded anew has another identity, and is known by its name.
        known = {item.whole_identity: by_name[item.name] for item in recordings if item.name in by_name}
        return split.held_out(recordings, share, known | by_identity, key)

    def changes(
        self, settings: DataConfig, training: Sequence[Recording], held_out: Sequence[Recording]
    ) -> dict[str, int]:
        """How many recordings are `new`, `gone` or have `changed_sides`, if any. It is an error if most are gone."""
        recordings = [*training, *held_out]
        was_held_out = {row["identity"]: row["held_out"] for row in self.rows}
        before = {row["identity"] for row in self.rows if not row.get("gone")}
        now = {item.identity for item in recordings}
        crossed = sum(was_held_out.get(item.identity) is True for item in training)
        crossed += sum(was_held_out.get(item.identity) is False for item in held_out)
        if not before or (before == now and not crossed):
            return {}
        gone = len(before - now)
        same_sources = settings.sources == self.settings.sources and settings.valid == self.settings.valid
        if 2 * gone > len(before) and same_sources:
            way_out = "Put the files back, or give their new place with --data."
            if any(source.startswith(arrays.PREFIX) for source in settings.sources):
                way_out = "Give the same arrays, or start a new run with another `out`."
            raise CodecError(
                f"{gone:,} of the {len(before):,} recordings that {self.run} has used are gone from its sources, or "
                f"have other content. The sources now hold {corpus.amount(recordings)}. {way_out} "
                f"To go on with what is there, remove {self.run / RECORDINGS}."
            )
        return {"new": len(now - before), "gone": gone, "changed_sides": crossed}


def write(run: Run, training: Sequence[Recording], held_out: Sequence[Recording], earlier: EarlierData | None) -> None:
    """Store the recordings with their sides. A held-out one that has gone stays listed, in case it comes back."""
    rows = [
        {"identity": item.identity, "name": item.name, "held_out": side}
        | ({} if item.whole_identity == item.identity else {"whole": item.whole_identity})
        for side, recordings in ((False, training), (True, held_out))
        for item in recordings
    ]
    if earlier:
        present = {row["identity"] for row in rows}
        rows += [row | {"gone": True} for row in earlier.rows if row["held_out"] and row["identity"] not in present]
    if earlier is None or rows != earlier.rows:
        files.write_rows(run / RECORDINGS, rows)
