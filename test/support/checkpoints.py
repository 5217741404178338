"""Changing a checkpoint's files."""

import json


def edit(path, *keys, **values):
    """Set `values` in the map that `keys` lead to."""
    content = place = json.loads(path.read_text())
    for key in keys:
        place = place[key]
    place.update(values)
    path.write_text(json.dumps(content))
