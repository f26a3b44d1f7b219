"""The built-in stages. A stage that a setting switches on has that setting's name."""

from decodekit.stages import bans, constraints, filters, internlm, penalties, temperature
from decodekit.stages.base import Stage

STAGES: dict[str, type[Stage]] = {
    stage.name: stage
    for module in (bans, constraints, filters, internlm, penalties, temperature)
    for stage in vars(module).values()
    if isinstance(stage, type) and issubclass(stage, Stage) and hasattr(stage, "name")
}


def stage_label(name: str) -> str:
    own = STAGES.get(name, Stage).display_name
    return own or name.replace("_", "-" if name.startswith(("top_", "min_")) else " ")
