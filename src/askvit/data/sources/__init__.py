"""One module for each layout, registered by one line in `askvit.data.layouts`.

Each defines `read(root: Directory, options: DataOptions) -> Reading | None`, which returns None for another layout.
"""
