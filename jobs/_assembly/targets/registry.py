from ..._config.config import Config
from ..._tasks.registry import stored_target, task_of  # noqa: F401
from .target import Target


def target_of(config: Config) -> type[Target]:
    return task_of(config).target_class
