"""What a check hands to the engine: an incident, and what the engine must know to act on it."""

from collections.abc import Hashable
from dataclasses import dataclass
from enum import Enum

from lightning_nanwatch.records.incident import Incident


class Harm(Enum):
    """What a finding puts at risk."""

    NONE = "nothing"  # Training can go on, so the finding is only reported.
    UPDATE = "the coming update"  # Leaving out this update keeps the model sound.
    STATE = "the model's state"  # The damage is done, and only a rollback can undo it.


@dataclass(frozen=True)
class Finding:
    """An incident and how to act on it. A plain ``Finding(incident)`` is reported once in a run, and then counted.

    An incident whose ``action`` is ``"raise"`` stops the run, whatever the other fields say.

    Attributes:
        key: If training goes on, findings with the same key are reported once. By default it is the incident's kind.
        harm: What is at risk. The check's ``Response`` says what the user wants done about it.
        state: How the model is left, for when the update is not made.
        obstacle: Why the update cannot be skipped exactly, if the check knows of a reason.
        needs_diagnosis: Whether the engine should call the check's ``explain`` before it decides.
        restores_buffers: False if the buffers that were saved at the start of the step are the damaged ones.
        is_duplicate: True if another rank reports the same skipped update, or the same exception.
        is_provisional: True for what is known of an exception so far. The next finding replaces it on disk.
        is_of_step: True if a finding that an event has given concerns the current step, which is then dropped.
    """

    incident: Incident
    key: Hashable = None
    harm: Harm = Harm.NONE
    state: str | None = None
    obstacle: str | None = None
    needs_diagnosis: bool = False
    restores_buffers: bool = True
    is_duplicate: bool = False
    is_provisional: bool = False
    is_of_step: bool = False


def findings(*incidents: Incident | None) -> list[Finding]:
    """Wrap each incident in a plain finding. None, which a judge returns when it finds nothing, is left out."""
    return [Finding(incident) for incident in incidents if incident is not None]
