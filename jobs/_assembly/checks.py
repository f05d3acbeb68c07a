from .._tasks.checks import check_config  # noqa: F401
