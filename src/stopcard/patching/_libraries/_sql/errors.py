"""Reading a driver's error through a framework's."""


def error_code(error: BaseException | None, *names: str) -> object:
    """The first of these attributes on `error` or its causes, as an ORM wraps a driver's error."""
    seen = set()
    while isinstance(error, Exception) and id(error) not in seen:
        seen.add(id(error))
        for name in names:
            if code := getattr(error, name, None):
                return code
        error = error.__cause__
    return None
