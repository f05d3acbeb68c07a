"""The ids of Arrow's view types. They are told by id, because pyarrow has no classes for them before version 16."""

STRING_VIEW = 39
BINARY_VIEW = 40
LIST_VIEW = 41
LARGE_LIST_VIEW = 42
LIST_VIEWS = (LIST_VIEW, LARGE_LIST_VIEW)
