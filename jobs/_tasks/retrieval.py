"""The task of retrieving each row's item from among the items of a table's other rows."""

from __future__ import annotations

from .._assembly.architectures import architecture_of
from .._assembly.targets.retrieval import Retrieval
from .._config.config import Config
from .tabular import TabularTask


class RetrievalTask(TabularTask):
    target_class = Retrieval

    @classmethod
    def applies_to(cls, config: Config) -> bool:
        return architecture_of(config.model).target == "retrieval"
