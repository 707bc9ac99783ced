"""Recognition of files that an operating system creates."""

_SYSTEM_FILES = {
    *("__macosx", "icon\r", "thumbs.db", "ehthumbs.db", "desktop.ini", "$recycle.bin"),
    *("system volume information", "lost+found", "@eadir", "#recycle", "#snapshot"),
}


def is_system_file(path: str) -> bool:
    """Return whether any segment of `path` is hidden, or is a file that an operating system creates."""
    return any(part.startswith(".") or part.casefold() in _SYSTEM_FILES for part in path.split("/"))
