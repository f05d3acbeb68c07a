from ..._tasks.registry import stored_target, target_of  # noqa: F401
