"""The `stopcard` logger, imported only when there is something to say."""


def warning(message: str, *args: object, error: BaseException | None = None) -> None:
    import logging

    logging.getLogger("stopcard").warning(message, *args, exc_info=error)


def error(message: str, *args: object, error: BaseException | None = None) -> None:
    import logging

    logging.getLogger("stopcard").error(message, *args, exc_info=error)


def exception(message: str, *args: object) -> None:
    import logging

    logging.getLogger("stopcard").exception(message, *args)
