from .._tasks.defaults import with_static_defaults  # noqa: F401
