"""The plug-in for verl, which `VERL_ENGINE_VENDOR=rlcore` turns on. See docs/guides/verl.md.

verl imports this module by its entry point, in every process. It has no public names.
"""

import os

if os.environ.get("VERL_ENGINE_VENDOR") == "rlcore":
    from ._registering import register_engines

    register_engines()
